"""What the Python client returns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from tercet.calls import is_type
from tercet_gateway.rpc import FINISH_REASONS
from tercet_proto import inference_pb2 as pb


@dataclass(frozen=True, slots=True)
class Choice[T]:
    """One answer or, in a stream, the next piece of the answer with this index."""

    index: int
    text: str
    tokens: list[int]
    finish_reason: str | None
    score: float | None
    reasoning: str
    tool_calls: Sequence[pb.ToolCall]
    logprobs: Sequence[pb.Logprob]
    _schema: Any = field(repr=False)

    @classmethod
    def of(cls, choice: pb.Choice, schema: Any) -> "Choice[Any]":
        score = choice.score if choice.HasField("score") else None
        reason = FINISH_REASONS[choice.finish_reason]
        return cls(
            choice.index,
            choice.text,
            choice.tokens[:],
            reason,
            score,
            choice.reasoning,
            choice.tool_calls[:],  # Lists, since protobuf's own containers cannot be pickled.
            choice.logprobs[:],
            schema,
        )

    @property
    def parsed(self) -> T:
        """The text as an instance of the type given as `schema`, or else as plain JSON."""
        if self.finish_reason == "length":
            raise ValueError("The answer was cut off before its end; raise max_tokens.")
        return TypeAdapter(self._schema).validate_json(self.text) if is_type(self._schema) else json.loads(self.text)


@dataclass(frozen=True, slots=True)
class Reply[T]:
    """A whole answer, or one piece of a stream. Beams come best first."""

    request_id: str
    choices: list[Choice[T]]
    usage: pb.Usage
    prompt_logprobs: Sequence[pb.Logprob]
    timings: Sequence[pb.Timing]

    @classmethod
    def of(cls, response: pb.GenerateResponse, schema: Any) -> "Reply[Any]":
        choices = [Choice.of(choice, schema) for choice in response.choices]
        return cls(response.request_id, choices, response.usage, response.prompt_logprobs[:], response.timings[:])

    @property
    def text(self) -> str:
        """The text of choice 0."""
        return "".join(choice.text for choice in self.choices if choice.index == 0)

    @property
    def parsed(self) -> T:
        return self.choices[0].parsed

    @property
    def tool_calls(self) -> Sequence[pb.ToolCall]:
        return [call for choice in self.choices if choice.index == 0 for call in choice.tool_calls]

    @property
    def message(self) -> dict[str, Any]:
        """Choice 0 as a message, to be added to a conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text, "reasoning": self.choices[0].reasoning, "tool_calls": calls}

    def __str__(self) -> str:
        return self.text
