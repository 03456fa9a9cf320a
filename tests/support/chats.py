"""Chats from OpenAI-like dicts, and a small model dressed in each family's chat template and control tokens."""

import json
import shutil
from pathlib import Path

from tercet_proto import inference_pb2 as api
from tercet_router.parser import ReplyParser

TEMPLATES = Path(__file__).parents[1] / "router" / "templates"
_MISTRAL = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
# Special tokens, and added tokens that are not special.
_TOKENS = {
    "plain": ([], []),
    "qwen": ([], ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]),
    "llama": (["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"], []),
    "mistral_list": (_MISTRAL, []),
    "mistral_args": ([*_MISTRAL, "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], []),
}
FAMILIES = list(_TOKENS)
_TOKENS |= {"qwen_tags": _TOKENS["qwen"], "nemotron": (["<TOOLCALL>", "</TOOLCALL>"], ["<think>", "</think>"])}
ALL_FAMILIES = list(_TOKENS)  # The engine's tests run FAMILIES through every case.

# Both define Unit, differently.
WEATHER = {
    "$defs": {"Unit": {"enum": ["C", "F"]}},
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 24}, "unit": {"$ref": "#/$defs/Unit"}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
DISTANCE = {
    "$defs": {"Unit": {"enum": ["km", "mi"]}},
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/Unit"}},
    "required": ["unit"],
    "additionalProperties": False,
}
SCHEMAS = {"weather": WEATHER, "distance": DISTANCE, "now": {"type": "object", "additionalProperties": False}}
TOOLS = [
    api.Tool(name="weather", description="Today's weather.", parameters_json=json.dumps(WEATHER)),
    api.Tool(name="distance", description="How far it is.", parameters_json=json.dumps(DISTANCE)),
    api.Tool(name="now"),
]


def dressed(family, folder):
    """Fills `folder` with the small Llama, under this family's template. "plain" knows no tools."""
    from transformers import AutoTokenizer

    from tests.support.models import model_folder

    shutil.copytree(model_folder("llama"), folder, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    special, ordinary = _TOKENS[family]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(ordinary)
    if family != "plain":
        tokenizer.chat_template = (TEMPLATES / f"{family}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    return tokenizer


def message(role, *content, **fields):
    parts = [api.Part(text=p) if isinstance(p, str) else api.Part(image=api.Image(data=p)) for p in content]
    return api.Message(role=role, content=parts, **fields)


def chat(*messages, variables=None, **fields):
    """A string is a user's message."""
    messages = [message("user", one) if isinstance(one, str) else one for one in messages]
    return api.Chat(messages=messages, template_kwargs_json=json.dumps(variables) if variables else "", **fields)


def written_calls(family, calls):
    """(name, arguments) pairs, as the family's models write them."""
    if family == "qwen_tags":
        return "\n".join(
            f"<tool_call>\n<function={name}>\n{tags(given)}</function>\n</tool_call>" for name, given in calls
        )
    calls = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    if family == "llama":
        return "; ".join(f'{{"name": "{name}", "parameters": {arguments}}}' for name, arguments in calls)
    if family == "mistral_args":
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls)
    objects = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls]
    if family == "nemotron":
        return f"<TOOLCALL>[{', '.join(objects)}]</TOOLCALL>"
    if family == "mistral_list":
        return f"[TOOL_CALLS] [{', '.join(objects)}]"
    return "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects)


def tags(arguments):
    texts = (json.dumps(one, ensure_ascii=False) if isinstance(one, list | dict) else one for one in arguments.values())
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in zip(arguments, texts, strict=True))


def joined(responses):
    """The choices of a stream, put together as the API says."""
    choices = {}
    for piece in (choice for response in responses for choice in response.choices):
        whole = choices.setdefault(piece.index, api.Choice(index=piece.index))
        assert not whole.finish_reason, "A choice went on after its end."
        whole.text += piece.text
        whole.reasoning += piece.reasoning
        whole.tokens.extend(piece.tokens)
        whole.logprobs.extend(piece.logprobs)
        whole.finish_reason = piece.finish_reason
        if piece.HasField("score"):
            whole.score = piece.score
        for call in piece.tool_calls:
            assert bool(call.id) == bool(call.name) == (call.index == len(whole.tool_calls))
            if call.id:
                whole.tool_calls.append(call)
            else:
                whole.tool_calls[call.index].arguments += call.arguments
    return [choices[index] for index in sorted(choices)]


def summary(choice):
    return choice.reasoning, choice.text, [(call.name, call.arguments) for call in choice.tool_calls]


def parse(form, text, rng=None):
    """The summary of a reply, read whole or in random pieces."""
    parser, responses, done = ReplyParser(form), [], 0
    while not responses or done < len(text):
        end = done + rng.randint(0, 7) if rng else len(text)
        responses.append(api.GenerateResponse())
        parser.feed(text[done:end], final=end >= len(text))
        parser.move_to(responses[-1].choices.add())
        done = end
    return summary(*joined(responses))
