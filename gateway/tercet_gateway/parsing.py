"""From untrusted bytes to checked values, with errors that name the field at fault."""

import codecs
import difflib
from typing import Annotated, Any, Generic, TypeVar

import orjson
from pydantic import Field, TypeAdapter, ValidationError

from tercet_common.errors import InvalidRequestError

MAX_DEPTH = 128
MAX_VALUES = 1 << 21

T = TypeVar("T")
Json = dict[str, Any]

# These bounds are what the gRPC fields can hold. The router checks the ranges that make sense.
Count = Annotated[int, Field(ge=0, lt=1 << 32)]
Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Int64 = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
TokenId = Annotated[Int64, Field(strict=True)]
Many = Annotated[list[T], Field(fail_fast=True)]


def load_object(body: bytes) -> Json:
    # Parsed values take some twenty times their room in the text, so they are counted first.
    containers = body.count(b"[") + body.count(b"{")
    if containers + body.count(b",") > MAX_VALUES:
        raise InvalidRequestError(f"The request has more than {MAX_VALUES:,} commas and brackets.")
    try:
        value = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("The request must be a JSON object.")
    if containers > MAX_DEPTH:
        _check_depth(value)
    return value


def _check_depth(value: Json) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
        if not level:
            return
    raise InvalidRequestError(f"The request is nested more than {MAX_DEPTH} levels deep.")


def json_text(value: Any) -> str:
    """Schemas and arguments come as objects, or already as text."""
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def refusal(field: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {reason}", field)


class Checker(Generic[T]):
    """Checks a JSON object against a type. A field that is null counts as omitted."""

    def __init__(self, shape: type[T]) -> None:
        self._adapter = TypeAdapter(shape)
        self._names = list(shape.__annotations__)

    def __call__(self, fields: Any, within: str = "") -> T:
        if isinstance(fields, dict):
            fields = {name: value for name, value in fields.items() if value is not None}
        try:
            return self._adapter.validate_python(fields)
        except ValidationError as invalid:
            # Of a union's complaints, the one that got furthest is about what was meant.
            error = max(invalid.errors(include_url=False, include_input=False), key=lambda each: len(each["loc"]))
        field = (within + _path(fields, error["loc"], error["type"] == "missing")).lstrip(".")
        if error["type"] != "extra_forbidden":
            raise refusal(field, f"{error['msg'][:400]}.")
        similar = difflib.get_close_matches(field, self._names, 1, cutoff=0.8)
        raise refusal(field, "this field is not supported." + "".join(f" Did you mean {name}?" for name in similar))


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """A location as `.messages[0].content`, without the steps that only name a branch of a union."""
    path = ""
    for step in location[:-1] if missing else location:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{str(step)[:80]}", value[step]
    return f"{path}.{location[-1]}" if missing else path
