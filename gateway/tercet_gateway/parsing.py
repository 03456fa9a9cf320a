"""From untrusted bytes to checked values, with errors that name the field at fault."""

import codecs
import difflib
import json
from collections.abc import Mapping
from typing import Annotated, Any

import orjson
from pydantic import Field, TypeAdapter, ValidationError

from tercet_common.errors import InvalidRequestError

MAX_DEPTH = 128
MAX_COMMAS = 1 << 21
MAX_BRACKETS = 1 << 18

_TOO_DEEP = f"The request is nested more than {MAX_DEPTH} levels deep."
_MARKS = bytes.maketrans(b"{123456789", b"[000000000")
_LONG_NUMBER = b"0" * 19

Json = dict[str, Any]

# These bounds are what the gRPC fields can hold. The router checks the ranges that make sense.
Count = Annotated[int, Field(ge=0, lt=1 << 32)]
Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Int64 = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
TokenId = Annotated[Int64, Field(strict=True)]
type Many[T] = Annotated[list[T], Field(fail_fast=True)]


def load_object(body: bytes) -> Json:
    # Parsed values take some twenty times their room in the text, so they are counted first.
    containers, commas, has_long_number = _survey(body)
    if containers > MAX_BRACKETS or commas > MAX_COMMAS:
        raise InvalidRequestError(
            f"The request has more than {MAX_BRACKETS:,} opening brackets or {MAX_COMMAS:,} commas."
        )
    try:
        value = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("The request must be a JSON object.")
    if containers > MAX_DEPTH:
        _check_depth(value)
    try:
        return json.loads(body, parse_int=exact_integer) if has_long_number else value
    except RecursionError:  # in a value that a repeated key replaced
        raise InvalidRequestError(_TOO_DEEP) from None


def _survey(body: bytes) -> tuple[int, int, bool]:
    marks = body.translate(_MARKS)
    return marks.count(b"["), marks.count(b","), _LONG_NUMBER in marks


def exact_integer(digits: str) -> int | orjson.Fragment:
    """orjson rounds an integer past 64 bits, and writes none. It does write a fragment, which no typed field takes."""
    return number if -(1 << 63) <= (number := int(digits)) < 1 << 64 else orjson.Fragment(digits)


def _check_depth(value: Json) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
        if not level:
            return
    raise InvalidRequestError(_TOO_DEEP)


def json_text(value: Any) -> str:
    """Schemas and arguments come as objects, or already as text."""
    try:
        return value if isinstance(value, str) else orjson.dumps(value).decode()
    except orjson.JSONEncodeError:  # The Python client's integers may pass 64 bits.
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def refusal(field: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {reason}", field)


class Checker[T]:
    """Checks a JSON object against a TypedDict. A field that is null counts as omitted; an unknown one is refused."""

    def __init__(self, shape: type[T]) -> None:
        self._adapter = TypeAdapter(shape)
        self._names = shape.__annotations__.keys()

    def __call__(self, given: Mapping[str, Any], within: str = "") -> T:
        fields = {name: value for name, value in given.items() if value is not None}
        if unknown := fields.keys() - self._names:
            name = min(unknown)[:80]
            hint = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, self._names, 1, 0.8))
            raise refusal(f"{within}.{name}" if within else name, f"this field is not supported.{hint}")
        try:
            return self._adapter.validate_python(fields)
        except ValidationError as invalid:
            errors = invalid.errors(include_url=False)
        # Of a union's complaints, the one that got furthest is about what was meant.
        paths = [_path(fields, error["loc"], error["type"] == "missing") for error in errors]
        path, error = max(zip(paths, errors, strict=True), key=lambda each: each[0].count(".") + each[0].count("["))
        cause = "this integer is too large" if isinstance(error["input"], orjson.Fragment) else error["msg"][:400]
        raise refusal((within + path).lstrip("."), f"{cause}.")


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """A location as `.messages[0].content`, without the steps that only name a branch of a union."""
    path = ""
    for step in location[:-1] if missing else location:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{str(step)[:80]}", value[step]
    return f"{path}.{location[-1]}" if missing else path
