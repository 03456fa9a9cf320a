"""Splits a reply's text into reasoning, text and tool calls as it arrives. How the text is cut makes no difference."""

import enum
import json
import re
import secrets

from tercet_common.parameters import CLOSING_TAG, KEY_END, KEY_START, VALUE_ENDS, WORDS, Parameters, json_look
from tercet_common.text import overhang
from tercet_proto import inference_pb2 as api
from tercet_router.reply import ReplyForm

# More than any format has from its trigger to the arguments, with the longest name.
_LONGEST_HEADER = 200
_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)
_PARAMETER = re.compile(rf"\n?(?:{KEY_START}(?P<key>.*){KEY_END}|</function>)")
_VALUE_END = re.compile("|".join(VALUE_ENDS))
# What more text may yet show to be a string.
_WORD, _NUMERAL = re.compile(r"[a-zA-Z]{0,5}"), re.compile(r"[-+.0-9eE]*")


class State(enum.Enum):
    START = enum.auto()  # Reasoning may begin.
    THOUGHT_START = enum.auto()
    THOUGHT = enum.auto()
    AFTER_THOUGHT = enum.auto()
    TEXT = enum.auto()  # A call may begin.
    ONLY_TEXT = enum.auto()
    ARGUMENTS = enum.auto()
    BETWEEN_PARAMETERS = enum.auto()  # These three are for arguments that are tags.
    VALUE_START = enum.auto()
    VALUE = enum.auto()
    BETWEEN_CALLS = enum.auto()


class ReplyParser:
    """Each state's method takes what it can from `_text`, and returns the state to go on in, or None to wait."""

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._begin, self._end = (form.thinking.begin, form.thinking.end) if form.thinking else ("", "")
        self._answer = State.TEXT if form.schemas else State.ONLY_TEXT
        self._state = State.THOUGHT_START if form.thinking_open else State.START if form.thinking else self._answer
        self._text = ""
        self._space: list[str] = []  # White space is given only once more text follows it.
        self._calls = 0
        self._depth = 0
        self._in_string = False
        self._parameters = Parameters(True)  # Of the tool that is being called.
        self._types: frozenset[str] = frozenset()  # Of the parameter that is being read.
        self._comma = ""
        # What has been parsed since `move_to`. A call comes with the pieces of its arguments.
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._pieces: list[tuple[api.ToolCall, list[str]]] = []

    @property
    def thinking(self) -> bool:
        return self._state in (State.THOUGHT_START, State.THOUGHT)

    @property
    def constrained(self) -> bool:
        """Whether a schema or the like is reading along, for which a special token is the text that it spells."""
        answer = self._form.answer
        held = self._form.must_call or (answer is not None and not answer.HasField("structural_tag"))
        return self._calls > 0 or (held and not self.thinking)

    @property
    def called(self) -> bool:
        """Whether the reply so far ends with a whole call."""
        return self._state is State.BETWEEN_CALLS

    def feed(self, text: str, final: bool = False) -> None:
        self._text += text
        while state := self._STEPS[self._state](self, final):
            self._state = state

    def move_to(self, choice: api.Choice) -> None:
        choice.reasoning, choice.text = "".join(self._reasoning), "".join(self._content)
        for call, arguments in self._pieces:
            call.arguments = "".join(arguments)
            choice.tool_calls.append(call)
        self._reasoning, self._content, self._pieces = [], [], []

    def _start(self, final: bool) -> State | None:
        if not self._form.answer:  # Under a grammar the mark comes first or not at all.
            self._take(len(self._text) - len(self._text.lstrip("\n")))
        if self._text.startswith(self._begin):
            self._text, self._space = self._text.removeprefix(self._begin), []
            return State.THOUGHT_START
        return None if self._begin.startswith(self._text) and not final else self._answer

    def _thought_start(self, final: bool) -> State | None:
        self._text = self._text.lstrip()
        return State.THOUGHT if self._text else None

    def _thought(self, final: bool) -> State | None:
        end = self._text.find(self._end)
        if end < 0:
            self._reasoning.append(self._take(len(self._text) - (0 if final else overhang(self._text, [self._end]))))
            return None
        self._reasoning.append(self._take(end))
        self._text, self._space = self._text.removeprefix(self._end), []
        return State.AFTER_THOUGHT

    def _after_thought(self, final: bool) -> State | None:
        if self._text in ("", "\n") and not final:
            return None
        self._text = self._text.removeprefix("\n").removeprefix("\n")
        return self._answer

    def _free_text(self, final: bool) -> State | None:
        triggers = self._form.calls.triggers
        if self._form.answer:  # Calls come instead of such a text, which may well hold a trigger.
            if not any(trigger.startswith(self._text[: len(trigger)]) for trigger in triggers):
                return State.ONLY_TEXT
        else:
            starts = [self._text.index(trigger) for trigger in triggers if trigger in self._text]
            self._content.append(self._take(min(starts, default=len(self._text) - overhang(self._text, triggers))))
        if header := self._form.header.match(self._text):
            return self._open_call(header)
        return State.ONLY_TEXT if final or len(self._text) > _LONGEST_HEADER else None

    def _only_text(self, final: bool) -> None:
        self._content += [*self._space, self._text]
        self._space, self._text = [], ""

    def _open_call(self, header: re.Match[str]) -> State:
        short = self._form.calls.short_ids
        label = secrets.token_hex(5)[:9] if short else f"call_{secrets.token_hex(12)}"
        self._pieces.append((api.ToolCall(index=self._calls, id=label, name=header["name"]), []))
        self._calls += 1
        self._text = self._text[header.end() :]
        if not self._form.calls.tagged:
            return State.ARGUMENTS
        self._parameters, self._comma = Parameters(self._form.schemas[header["name"]]), ""
        self._give("{")
        return State.BETWEEN_PARAMETERS

    def _arguments(self, final: bool) -> State | None:
        end, state = len(self._text), None
        for mark in _JSON_MARK.finditer(self._text):
            if mark[0] == '"':
                self._in_string = not self._in_string
            elif mark[0] == "\\" and not final:  # What it escapes is still to come.
                end = mark.start()
            elif mark[0] in "{}" and not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if self._depth == 0:
                    end, state = mark.end(), State.BETWEEN_CALLS
                    break
        self._give(self._text[:end])
        self._text = self._text[end:]
        return state

    def _between_parameters(self, final: bool) -> State | None:
        if not (tag := _PARAMETER.match(self._text)):
            return None
        self._text = self._text[tag.end() :]
        if tag["key"] is None:
            self._give("}")
            return State.BETWEEN_CALLS
        self._give(f"{self._comma}{json.dumps(tag['key'], ensure_ascii=False)}: ")
        self._types, self._comma = self._parameters.types(tag["key"]), ", "
        return State.VALUE_START

    def _value_start(self, final: bool) -> State | None:
        value, whole = self._value_so_far()
        if not whole and (_WORD.fullmatch(value) or ("integer" in self._types and _NUMERAL.fullmatch(value))):
            return None
        self._in_string = not re.match(json_look(self._types), value)
        if self._in_string:
            self._give('"')
        elif value in WORDS:
            self._text = WORDS[value] + self._text.removeprefix(value)
        return State.VALUE

    def _value(self, final: bool) -> State | None:
        value, whole = self._value_so_far()
        self._give(json.dumps(value, ensure_ascii=False)[1 : None if whole else -1] if self._in_string else value)
        rest = self._text[len(value) :]
        self._text = rest.partition(CLOSING_TAG)[2] if whole else rest
        return State.BETWEEN_PARAMETERS if whole else None

    def _value_so_far(self) -> tuple[str, bool]:
        if end := _VALUE_END.search(self._text):
            return self._text[: end.start()], True
        return self._text[: len(self._text) - overhang(self._text, VALUE_ENDS)], False

    def _give(self, arguments: str) -> None:
        if arguments:
            if not self._pieces:
                self._pieces.append((api.ToolCall(index=self._calls - 1), []))
            self._pieces[-1][1].append(arguments)

    def _between_calls(self, final: bool) -> State | None:
        if header := self._form.header.search(self._text):
            return self._open_call(header)
        self._text = self._text[-_LONGEST_HEADER:]
        return None

    def _take(self, length: int) -> str:
        """The next characters, without the white space at their end."""
        taken, self._text = self._text[:length], self._text[length:]
        solid = taken.rstrip()
        if not solid:
            self._space.append(taken)
            return ""
        space, self._space = self._space, [taken[len(solid) :]]
        return "".join(space) + solid

    _STEPS = {  # noqa: RUF012
        State.START: _start,
        State.THOUGHT_START: _thought_start,
        State.THOUGHT: _thought,
        State.AFTER_THOUGHT: _after_thought,
        State.TEXT: _free_text,
        State.ONLY_TEXT: _only_text,
        State.ARGUMENTS: _arguments,
        State.BETWEEN_PARAMETERS: _between_parameters,
        State.VALUE_START: _value_start,
        State.VALUE: _value,
        State.BETWEEN_CALLS: _between_calls,
    }
