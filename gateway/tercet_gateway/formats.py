"""The ways in which OpenAI, TensorRT-LLM and vLLM ask for constrained output, as one Grammar."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from tercet_gateway.parsing import Checker, Json, Many, json_text, refusal
from tercet_proto import inference_pb2 as pb


class Formats(TypedDict, total=False):
    response_format: Json
    structured_outputs: Json
    guided_json: Json | str
    guided_regex: str
    guided_choice: Many[str]
    guided_grammar: str


class _ResponseFormat(TypedDict, total=False):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: Json
    schema: Json | str
    regex: str
    ebnf: str
    structures: Many[Json]
    triggers: Many[str]
    format: Json


class _StructuredOutputs(TypedDict, total=False):
    json: Json | str
    json_object: bool
    regex: str
    choice: Annotated[Many[str], Field(min_length=1)]
    grammar: str
    structural_tag: Json | str
    disable_any_whitespace: Literal[False]
    disable_additional_properties: Literal[False]


_check_format = Checker(_ResponseFormat)
_check_outputs = Checker(_StructuredOutputs)

_KINDS: dict[str, Callable[[Any], pb.Grammar]] = {
    "json": lambda schema: pb.Grammar(json_schema=json_text(schema)),
    "json_object": lambda _: pb.Grammar(json_object=True),
    "regex": lambda regex: pb.Grammar(regex=regex),
    "choice": lambda texts: pb.Grammar(choice=pb.Grammar.Choices(texts=texts)),
    "grammar": lambda ebnf: pb.Grammar(ebnf=ebnf),
    "structural_tag": lambda tag: pb.Grammar(structural_tag=json_text(tag)),
}


def grammar_of(body: Formats) -> tuple[str, pb.Grammar] | None:
    """The one grammar that the request asks for, if any, and the field that asks."""
    asked = {
        f"guided_{kind}": _KINDS[kind](value)
        for kind in ("json", "regex", "choice", "grammar")
        if (value := body.get(f"guided_{kind}")) is not None
    }
    if "structured_outputs" in body:
        for kind, value in _check_outputs(body["structured_outputs"], "structured_outputs").items():
            if value is not False:
                asked[f"structured_outputs.{kind}"] = _KINDS[kind](value)
    if "response_format" in body and (grammar := format_grammar(body["response_format"], "response_format")):
        asked["response_format"] = grammar
    if len(asked) > 1:
        first, second, *_ = asked
        raise refusal(second, f"cannot be combined with {first}; give one constraint.")
    return next(iter(asked.items()), None)


def format_grammar(fields: Json, name: str) -> pb.Grammar | None:
    given: Json = dict(_check_format(fields, name))

    def take(key: str) -> Any:
        if key not in given:
            raise refusal(f"{name}.{key}", "Field required.")
        return given.pop(key)

    match kind := take("type"):
        case "text":
            grammar = None
        case "json_object" if "schema" not in given:
            grammar = pb.Grammar(json_object=True)
        case "json_schema" if "schema" not in given:
            # OpenAI wraps the schema with its name; TensorRT-LLM also takes it bare.
            wrapper = take("json_schema")
            wrapped = "schema" in wrapper or ("name" in wrapper and wrapper.keys() <= {"name", "description", "strict"})
            schema = wrapper.get("schema") if wrapped else wrapper
            grammar = pb.Grammar(json_object=True) if schema is None else _KINDS["json"](schema)
        case "json" | "json_object" | "json_schema":
            grammar = _KINDS["json"](take("schema"))
        case "regex":
            grammar = pb.Grammar(regex=take("regex"))
        case "ebnf":
            grammar = pb.Grammar(ebnf=take("ebnf"))
        case _:
            keys = ("format",) if "format" in given else ("structures", "triggers")
            grammar = _KINDS["structural_tag"]({key: take(key) for key in keys})
    if given:
        raise refusal(f"{name}.{next(iter(given))}", f"does not go with the type {kind}.")
    return grammar
