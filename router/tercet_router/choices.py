"""Writes the tokens that decode reports into the choices of a response."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tercet_common.text import TextRules, TextStream
from tercet_common.vocabulary import Vocabulary
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as workers
from tercet_router.parser import ReplyParser
from tercet_router.reply import ReplyForm


def spell(logprobs: Iterable[api.Logprob], pieces: Sequence[bytes]) -> None:
    for entry in logprobs:
        entry.piece = pieces[entry.token]
        for other in entry.top:
            other.piece = pieces[other.token]


class Choices:
    def __init__(self, rules: TextRules, vocabulary: Vocabulary, form: ReplyForm | None) -> None:
        self._rules = rules
        self._vocabulary = vocabulary
        self._form = None if form is None or form.plain else form
        self._streams: dict[int, TextStream] = defaultdict(lambda: TextStream(rules))
        self._parsers: dict[int, ReplyParser] = {}
        self.tokens = self.reasoning_tokens = 0

    def write(self, reports: Sequence[workers.Tokens], response: api.GenerateResponse) -> None:
        """Adds one Choice for each index that `reports` speak of."""
        for report in reports if len(reports) == 1 else _merged(reports):
            tokens, finish = report.tokens[:], report.finish_reason
            if not tokens and not finish:
                continue
            self.tokens += len(tokens)
            choice = response.choices.add(index=report.choice, tokens=tokens, finish_reason=finish)
            stream = self._streams[report.choice]
            if self._form:
                self._parse(self._form, stream, tokens, choice)
            else:
                choice.text = stream.finish(tokens, finish == api.STOP) if finish else stream.push(tokens)
            if report.logprobs:
                choice.logprobs.extend(report.logprobs)
                spell(choice.logprobs, self._vocabulary.pieces)
            if finish:
                choice.stop_string = stream.stop_string.decode()
                if report.HasField("score"):
                    choice.score = report.score

    def count(self, usage: api.Usage, prompt_tokens: int) -> None:
        usage.prompt_tokens, usage.completion_tokens = prompt_tokens, self.tokens
        usage.reasoning_tokens = self.reasoning_tokens

    def _parse(self, form: ReplyForm, stream: TextStream, tokens: list[int], choice: api.Choice) -> None:
        """Token by token, since what a special token spells depends on where it stands."""
        if choice.index not in self._parsers:
            self._parsers[choice.index] = ReplyParser(form)
        parser, pieces, finish = self._parsers[choice.index], self._vocabulary.pieces, choice.finish_reason
        for place, token in enumerate(tokens, 1):
            shown = token in self._vocabulary.special and (parser.constrained or pieces[token] in form.marks)
            stream.pieces = pieces if shown and token not in self._rules.stop_tokens else self._rules.pieces
            thinking = parser.thinking
            last = finish and place == len(tokens)
            parser.feed(stream.finish([token], finish == api.STOP) if last else stream.push([token]))
            self.reasoning_tokens += thinking or parser.thinking
        if finish:
            parser.feed("" if tokens else stream.finish([], stopped=False), final=True)
            if finish == api.STOP and parser.called:
                choice.finish_reason = api.TOOL_CALLS
        parser.move_to(choice)


def _merged(reports: Sequence[workers.Tokens]) -> list[workers.Tokens]:
    merged: dict[int, workers.Tokens] = defaultdict(workers.Tokens)
    for report in reports:
        merged[report.choice].MergeFrom(report)
    return [merged[index] for index in sorted(merged)]
