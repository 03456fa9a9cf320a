"""What a request has delivered, so that a new attempt goes on from there and nothing is delivered twice."""

from collections import defaultdict

from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb


class StrayedError(Exception):
    """A beam search that was run again has left what was delivered. Rounding can do that."""


class Journal:
    def __init__(self) -> None:
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)
        self._finished: set[int] = set()
        self._repeats: dict[int, int] = {}
        """For each choice that the attempt has not caught up on, the tokens that it will report again."""
        self._strayed = False

    @property
    def longest(self) -> int:
        return max(map(len, self._tokens.values()), default=0)

    def record(self, report: pb.Tokens) -> bool:
        """Cut from the report what was delivered before. Return whether anything is left."""
        choice = report.choice
        if self._repeats and choice in self._repeats and not self._trim(report):
            return False
        self._tokens[choice] += report.tokens
        if report.finish_reason:
            self._finished.add(choice)
        return True

    def resume(self, job: pb.Job, model: pb.ModelFacts) -> None:
        """Turn a copy of the request's job into that of its next attempt."""
        self._repeats = {}
        if not self._tokens:
            return
        job.prompt.ClearField("logprobs")
        scored = job.HasField("beams") or job.HasField("score_length_penalty")  # which takes every token's logprob
        if job.n <= 1 and not (scored or model.encoder_decoder or self._finished):
            job.prompt.tokens.extend(self._tokens[0])
            job.resumed = len(self._tokens[0])
            return
        choices = range(1 if job.HasField("beams") else job.n)
        self._repeats = {choice: len(self._tokens[choice]) for choice in choices}
        # Forcing leaves a search one beam where it had many, which changes its result. So that is the last resort.
        if self._strayed or not job.HasField("beams"):
            job.forced.extend(api.TokenIds(ids=self._tokens[choice]) for choice in choices)

    def _trim(self, report: pb.Tokens) -> bool:
        choice, delivered = report.choice, self._tokens[report.choice]
        start, repeated = len(delivered) - self._repeats[choice], min(self._repeats[choice], len(report.tokens))
        ends_early = report.finish_reason and repeated < self._repeats[choice]
        if ends_early or report.tokens[:repeated] != delivered[start : start + repeated]:
            self._strayed = True
            raise StrayedError
        self._repeats[choice] -= repeated
        del report.tokens[:repeated]
        del report.logprobs[:repeated]
        if choice in self._finished:
            for field in ("tokens", "logprobs", "finish_reason", "score"):
                report.ClearField(field)
        elif not self._repeats[choice]:
            del self._repeats[choice]
        return bool(report.tokens or report.finish_reason or report.last)
