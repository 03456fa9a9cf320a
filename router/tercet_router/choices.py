"""Writes the tokens that decode reports into the choices of a response."""

from collections.abc import Iterable, Sequence

from tercet_common.text import TextRules, TextStream
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as workers


def spell(logprobs: Iterable[api.Logprob], pieces: Sequence[bytes]) -> None:
    for entry in logprobs:
        entry.piece = pieces[entry.token]
        for other in entry.top:
            other.piece = pieces[other.token]


class Choices:
    def __init__(self, rules: TextRules, pieces: Sequence[bytes]) -> None:
        self._rules = rules
        self._pieces = pieces
        self._streams: dict[int, TextStream] = {}
        self.tokens = 0

    def write(self, reports: Sequence[workers.Tokens], response: api.GenerateResponse) -> None:
        """Adds one Choice for each index that `reports` speak of."""
        for report in reports if len(reports) == 1 else _merged(reports):
            tokens, finish = report.tokens[:], report.finish_reason
            if not tokens and not finish:
                continue
            stream = self._streams.get(report.choice)
            if stream is None:
                stream = self._streams[report.choice] = TextStream(self._rules)
            text = stream.finish(tokens, finish == api.STOP) if finish else stream.push(tokens)
            choice = response.choices.add(index=report.choice, text=text, tokens=tokens, finish_reason=finish)
            self.tokens += len(tokens)
            if report.logprobs:
                choice.logprobs.extend(report.logprobs)
                spell(choice.logprobs, self._pieces)
            if finish and report.HasField("score"):
                choice.score = report.score


def _merged(reports: Sequence[workers.Tokens]) -> list[workers.Tokens]:
    merged: dict[int, workers.Tokens] = {}
    for report in reports:
        if report.choice not in merged:
            merged[report.choice] = workers.Tokens()
        merged[report.choice].MergeFrom(report)
    return [merged[index] for index in sorted(merged)]
