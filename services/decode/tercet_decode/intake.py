"""From a job to its search, which may have to wait for a grammar."""

from collections.abc import Callable, Mapping
from typing import Any

from tercet_common.vocabulary import Vocabulary
from tercet_core.site import Site
from tercet_decode.beams import Beams
from tercet_decode.grammars import GrammarCompiler
from tercet_decode.processors import Processor
from tercet_decode.sampling import Sampling
from tercet_decode.search import Search
from tercet_proto import workers_pb2 as pb


class Intake:
    def __init__(
        self, site: Site, vocabulary: Vocabulary, grammars: GrammarCompiler, processors: Mapping[str, Processor]
    ) -> None:
        self._site = site
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._processors = processors
        self._compiling: set[int] = set()

    def open(self, attempt: int, job: pb.Job, then: Callable[[Search], None]) -> None:
        if not job.grammar.WhichOneof("kind"):
            return then(self._search(attempt, job, None))
        grammar = self._grammars.compile(job.grammar)
        self._compiling.add(attempt)

        def compiled() -> None:
            if attempt in self._compiling:
                self._compiling.remove(attempt)
                try:
                    then(self._search(attempt, job, grammar.result()))
                except Exception as error:
                    self._site.fail(attempt, error)

        self._site.when_done(grammar, compiled)

    def _search(self, attempt: int, job: pb.Job, grammar: Any) -> Search:
        kind = Beams if job.HasField("beams") else Sampling
        search = kind(attempt, job, self._vocabulary.spelling(job.skip_special_tokens), grammar)
        search.processors = [(name, self._processors[name].bind(job.request_id)) for name in job.logits_processors]
        return search

    def end(self, attempt: int) -> None:
        self._compiling.discard(attempt)

    def close(self) -> None:
        self._grammars.close()
