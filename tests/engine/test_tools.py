"""Tool calls and reasoning on real workers, under real grammars."""

import contextlib
import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import grpc
import jsonschema
import pytest

from tercet_proto import inference_pb2 as api
from tests.gateway.mock import start_gateway
from tests.support.chats import FAMILIES, SCHEMAS, TOOLS, WEATHER, chat, dressed, joined, summary, written_calls
from tests.support.engine import start_engine
from tests.support.served import Setup

CALLS = [("weather", {"city": "a}] {é", "unit": "C"}), ("distance", {"unit": "km"}), ("now", {})]
REQUIRED = {"mode": api.ToolChoice.REQUIRED}
THINKERS = ("qwen", "mistral_args")
_script = {}  # The prompt's length and the tokens to follow, for the one request that is running.


def follow_script(request_id, logits, histories, stream):
    """Favours the script's next token. Where the grammar forbids that one, the model says what it likes."""
    prompt, script = _script["prompt"], _script["tokens"]
    for row, history in enumerate(histories):
        if (place := len(history) - prompt) < len(script):
            logits[row, 0, script[place]] += 100


class Model:
    def __init__(self, family, tokenizer, engine):
        self.family, self.tokenizer, self.engine = family, tokenizer, engine
        self.thinks = family in THINKERS

    def ask(self, asked, script=None, **fields):
        """The choices, which must be the same streamed and whole."""
        request = api.GenerateRequest(chat=asked, **{"max_tokens": 400} | fields)
        if script is not None:
            self.script(len(self.engine.stub.Tokenize(api.TokenizeRequest(chat=asked)).ids), script)
            request.logits_processors.append("script")
        response = self.engine.generate(request)
        streamed = joined(self.engine.stub.GenerateStream(request))
        assert [summary(choice) for choice in streamed] == [summary(choice) for choice in response.choices]
        self.usage = response.usage
        return response.choices

    def script(self, prompt_tokens, text):
        _script.update(prompt=prompt_tokens, tokens=[*self.tokenizer.encode(text), self.tokenizer.eos_token_id])

    def think(self, text):
        return f"<think>\n{text}\n</think>\n\n" if "qwen" in self.family else f"[THINK]{text}[/THINK]"


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """Gives a family's model, which starts on first use."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(family):
            folder = tmp_path_factory.mktemp(family)
            tokenizer = dressed(family, folder)
            setup = Setup(str(folder), workers="pd", logits_processor={"script": f"{__name__}:follow_script"})
            engine = stack.enter_context(start_engine(setup))
            stack.callback(engine.assert_clean)
            return Model(family, tokenizer, engine)

        yield start


@pytest.fixture(params=FAMILIES)
def model(request, started):
    return started(request.param)


@pytest.fixture(params=THINKERS)
def thinker(request, started):
    return started(request.param)


def valid_calls(choice):
    assert choice.finish_reason == api.TOOL_CALLS
    assert len({call.id for call in choice.tool_calls}) == len(choice.tool_calls)
    calls = [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])
    return calls


def test_text_and_then_parallel_calls_come_apart(model):
    (choice,) = model.ask(chat("Go", tools=TOOLS), "Let me see.\n" + written_calls(model.family, CALLS))
    assert (choice.text, valid_calls(choice)) == ("Let me see.", CALLS)


def test_a_model_with_tools_may_just_answer(model):
    (choice,) = model.ask(chat("Go", tools=TOOLS), "No <tool is {needed} [TOOL\n")
    assert (summary(choice), choice.finish_reason) == (("", "No <tool is {needed} [TOOL\n", []), api.STOP)


def test_arguments_fit_the_chosen_tool_when_the_model_would_give_those_of_another(model):
    script = written_calls(model.family, [("distance", {"unit": "C"})])
    (choice,) = model.ask(chat("Go", tools=TOOLS, parallel_tool_calls=False), script)
    assert [name for name, _ in valid_calls(choice)] == ["distance"]


def test_without_parallel_calls_the_first_call_ends_the_reply(model):
    (choice,) = model.ask(chat("Go", tools=TOOLS, parallel_tool_calls=False), written_calls(model.family, CALLS))
    assert valid_calls(choice) == CALLS[:1]


@pytest.mark.parametrize("search", [{"sampling": {"temperature": 1.5, "seed": 3}}, {"beams": {"width": 4}}])
def test_a_random_model_that_must_call_gives_valid_calls_in_every_choice(model, search):
    asked = chat("Go", tools=TOOLS, tool_choice=REQUIRED, parallel_tool_calls=False)
    choices = model.ask(asked, model.think("Hm.") if model.thinks else None, n=4, **search)
    assert [len(valid_calls(choice)) for choice in choices] == [1] * 4
    assert not any(choice.text for choice in choices)


def test_arguments_that_are_tags_come_as_json_after_reasoning_and_in_every_choice(started):
    model = started("qwen_tags")
    (choice,) = model.ask(chat("Go", tools=TOOLS), model.think("Hm.") + "So:\n" + written_calls(model.family, CALLS))
    assert (choice.reasoning, choice.text, valid_calls(choice)) == ("Hm.", "So:", CALLS)
    asked = chat("Go", tools=TOOLS, tool_choice={"name": "weather"})
    for search in ({"sampling": {"temperature": 1.5, "seed": 3}}, {"beams": {"width": 2}}):
        choices = model.ask(asked, model.think("Hm."), n=2, **search)
        assert [name for choice in choices for name, _ in valid_calls(choice)] == ["weather"] * 2


def test_a_named_tool_is_the_one_called(model):
    (choice,) = model.ask(chat("Go", tools=TOOLS, tool_choice={"name": "distance"}), written_calls(model.family, CALLS))
    assert [name for name, _ in valid_calls(choice)] == ["distance"]


def test_with_tool_choice_none_nothing_is_a_call(model):
    script = written_calls(model.family, CALLS[1:2])
    (choice,) = model.ask(chat("Go", tools=TOOLS, tool_choice={"mode": api.ToolChoice.NONE}), script)
    assert "distance" in choice.text and not choice.tool_calls and choice.finish_reason == api.STOP


def test_a_call_that_is_cut_off_ends_for_length(model):
    script = written_calls(model.family, CALLS)
    cut = len(model.tokenizer.encode(script[: script.index("unit")]))
    (choice,) = model.ask(chat("Go", tools=TOOLS), script, max_tokens=cut)
    assert choice.finish_reason == api.LENGTH
    assert choice.tool_calls[0].arguments.startswith('{"city"')


def test_with_tools_and_a_schema_the_reply_is_calls_or_fits_the_schema(model):
    grammar = {"json_schema": json.dumps({"properties": {"name": {"type": "string"}}, "type": "object"})}
    (called,) = model.ask(chat("Go", tools=TOOLS), written_calls(model.family, CALLS), grammar=grammar)
    assert valid_calls(called) == CALLS
    answer = '{"name": "a <tool_call>"}'
    (answered,) = model.ask(chat("Go", tools=TOOLS), answer, grammar=grammar)
    assert summary(answered) == ("", answer, [])


def test_reasoning_has_its_own_field_and_may_speak_of_calls(thinker):
    thought = 'I could write <tool_call> or {"name": "x"'
    script = thinker.think(thought) + written_calls(thinker.family, CALLS)
    for fields in ({}, {"tool_choice": REQUIRED}):
        (choice,) = thinker.ask(chat("Go", tools=TOOLS, **fields), script)
        assert (choice.reasoning, choice.text, valid_calls(choice)) == (thought, "", CALLS)
    assert thinker.usage.reasoning_tokens == len(thinker.tokenizer.encode(thinker.think(thought).rstrip()))


@pytest.mark.parametrize("beams", [None, {"width": 3}])
@pytest.mark.parametrize(
    ("family", "variables"),
    [("mistral_args", {}), ("qwen", {}), ("qwen", {"always_think": True}), ("qwen", {"enable_thinking": False})],
)
def test_a_schema_holds_the_text_with_thinking_on_and_off(started, family, variables, beams):
    model = started(family)
    script = model.think("Hm.")
    script = "" if "enable_thinking" in variables else script.removeprefix("<think>\n" if variables else "")
    grammar = {"json_schema": json.dumps(WEATHER)}
    (choice,) = model.ask(chat("Go", variables=variables), script, grammar=grammar, beams=beams)
    assert (choice.reasoning, choice.finish_reason) == ("Hm." if script else "", api.STOP)
    jsonschema.validate(json.loads(choice.text), WEATHER)


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ({"json_object": True}, '{"a": [1]}'),
        ({"regex": r"\n[a-c]{3}"}, "\nabc"),
        ({"ebnf": 'root ::= "x" [0-9]'}, "x7"),
        ({"choice": {"texts": ["yes", "no"]}}, "no"),
        ({"structural_tag": '{"format": {"type": "const_string", "value": "ok"}}'}, "ok"),
        (
            {"structural_tag": '{"structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f"]}'},
            "so <f>1</f>",
        ),
    ],
)
def test_every_kind_of_grammar_begins_after_the_reasoning(thinker, grammar, text):
    (choice,) = thinker.ask(chat("Go"), thinker.think("Hm.").rstrip() + "\n\n" + text, grammar=grammar)
    assert summary(choice) == ("Hm.", text, [])


def test_a_schema_that_cannot_be_compiled_is_refused_as_a_fault_of_tools(model):
    broken = api.Tool(name="f", parameters_json='{"properties": {"x": {"$ref": "#/$defs/gone"}}, "required": ["x"]}')
    with pytest.raises(grpc.RpcError) as refused:
        model.ask(chat("Go", tools=[broken]))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert dict(refused.value.trailing_metadata())["tercet-field"] == "tools"


def test_the_example_in_the_docs_prints_the_models_call(started, capsys):
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/tools.md").read_text(), re.DOTALL)[1]
    model = started("qwen")
    with start_gateway(SimpleNamespace(address=model.engine.grpc_address)) as gateway:

        def create(messages, tools, **fields):
            """The random model must be told what to say."""
            prompt = gateway.send("/tokenize", {"messages": messages, "tools": tools}).json["count"]
            model.script(prompt, written_calls("qwen", [("weather", {"city": "Oslo"})]))
            return real(messages=messages, tools=tools, **fields, extra_body={"logits_processors": ["script"]})

        real, gateway.openai.chat.completions.create = gateway.openai.chat.completions.create, create
        exec(example, {"client": gateway.openai, "model": model.engine.model})
    assert capsys.readouterr().out == 'weather {"city": "Oslo"}\n'
