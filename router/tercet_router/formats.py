"""How models write tool calls and reasoning. A model's forms are recognised in what its chat template writes."""

import re
from dataclasses import dataclass

from tercet_router.template import ChatTemplate, Message


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are written as `opening (head NAME neck ARGUMENTS tail)+ closing`, which begins with one of `triggers`.

    The signature and these five are regular expressions that both xgrammar and Python read.
    """

    signature: str  # What a template of this kind writes, given a tool named `probe` and a call of it.
    triggers: tuple[str, ...]  # Sorted.
    head: str
    neck: str
    tail: str = ""
    opening: str = ""
    closing: str = ""
    marks: tuple[str, ...] = ()  # What may be a special token, up to the first arguments.
    short_ids: bool = False  # The template takes only ids of nine letters and digits.
    one_a_turn: bool = False  # The template takes only one call in a message.
    tagged: bool = False  # The arguments are not JSON but tags, as in `tercet_common.parameters`, and end at `tail`.


QWEN = CallFormat(
    signature=r'<tool_call>\s*\{"name":',
    triggers=("<tool_call>",),
    head=r'<tool_call>\n\{"name": "',
    neck='", "arguments": ',
    tail=r"\}\n</tool_call>\n?",
    marks=("<tool_call>",),
)
MISTRAL_LIST = CallFormat(
    signature=r"\[TOOL_CALLS\]\s*\[",
    triggers=("[TOOL_CALLS]",),
    opening=r"\[TOOL_CALLS\] ?\[",
    head=r'\{"name": "',
    neck='", "arguments": ',
    tail=r'(, "id": "[a-zA-Z0-9]{9}")?\}(, )?',
    closing=r"\]",
    marks=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    signature=r"\[TOOL_CALLS\]probe\[(CALL_ID|ARGS)\]",
    triggers=("[TOOL_CALLS]",),
    head=r"\[TOOL_CALLS\]",
    neck=r"(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]",
    marks=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
LLAMA = CallFormat(
    signature=r'\{"name": ("probe"|function name), "parameters":',
    triggers=('{"name": "',),
    head=r'\{"name": "',
    neck='", "parameters": ',
    tail=r"\}(; ?|\n)?",
    one_a_turn=True,
)
NEMOTRON = CallFormat(
    signature=r'<TOOLCALL>\[\{"name": "probe"',
    triggers=("<TOOLCALL>",),
    opening=r"<TOOLCALL>\[",
    head=r'\{"name": "',
    neck='", "arguments": ',
    tail=r"\}(, )?",
    closing=r"\]</TOOLCALL>\n?",
    marks=("<TOOLCALL>",),
)
QWEN_TAGS = CallFormat(
    signature=r"<tool_call>\n<function=probe>\n<parameter=x>\n1\n</parameter>",
    triggers=("<function=", "<tool_call>"),  # A model may leave out <tool_call>.
    head=r"(<tool_call>\n)?<function=",
    neck=r">\n",
    tail=r"</function>\n</tool_call>\n{0,2}",
    marks=("<tool_call>",),
    tagged=True,
)
CALL_FORMATS = (QWEN, MISTRAL_LIST, MISTRAL_ARGS, LLAMA, NEMOTRON, QWEN_TAGS)


@dataclass(frozen=True, slots=True)
class Thinking:
    begin: str
    end: str


THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


def find_call_format(template: ChatTemplate) -> CallFormat | None:
    """None if the template does not show tools to the model, or has it call them in some other way."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "probe", "description": "zqprobe", "parameters": parameters}}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    history: list[Message] = [
        {"role": "user", "content": "x"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "x", "name": "probe", "tool_call_id": "123456789"},
    ]
    text = template.attempt(history, tools=[tool], add_generation_prompt=True)
    return next((form for form in CALL_FORMATS if "zqprobe" in text and re.search(form.signature, text)), None)


def find_thinking(template: ChatTemplate) -> Thinking | None:
    return next((marks for marks in THINKING if marks.begin in template.source or marks.end in template.source), None)
