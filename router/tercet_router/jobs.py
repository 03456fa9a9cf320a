"""Turns a checked request into a Job. This is the one place where defaults are filled in."""

import json
import random
from collections.abc import Callable, Iterable
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_common.states import states_held
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as workers

GREEDY_BELOW = 1e-5
_EARLY_STOPPING = {False: api.Beams.HEURISTIC, True: api.Beams.WHEN_FULL, "never": api.Beams.NEVER}
_GREEDY = api.Sampling(temperature=0, top_k=0, top_p=1, min_p=0)


class JobBuilder:
    """`spellings` gives the token sequences that spell a word."""

    def __init__(
        self, settings: Settings, facts: workers.ModelFacts, spellings: Callable[[str], Iterable[list[int]]]
    ) -> None:
        self._facts = facts
        self._spellings = spellings
        config = json.loads(facts.generation_config_json or "{}")
        self._config: dict[str, Any] = {key: value for key, value in config.items() if value is not None}
        # The settings that apply only with `--generation-config model`.
        self._optional = self._config if settings.generation_config == "model" else {}
        self.default_sampling = _GREEDY
        if self._optional.get("do_sample"):
            self.default_sampling = api.Sampling(
                temperature=self._config.get("temperature", 1),
                top_k=self._config.get("top_k", 0),
                top_p=self._config.get("top_p", 1),
                min_p=self._config.get("min_p", 0),
            )

    def build(self, request: api.GenerateRequest, grammar: api.Grammar | None) -> workers.Job:
        """All of the Job that does not depend on the prompt; `fit` does the rest."""
        job = workers.Job(
            n=request.n or 1,
            grammar=grammar,
            logits_processors=request.logits_processors,
            skip_special_tokens=request.skip_special_tokens or not request.HasField("skip_special_tokens"),
        )
        if self._facts.encoder_decoder:
            job.start_token = self._facts.start_token
        job.prompt.cache_salt = request.cache_salt
        job.prompt.priority = request.priority
        if request.HasField("logprobs"):
            job.logprobs = request.logprobs
        if request.HasField("prompt_logprobs"):
            if self._facts.encoder_decoder:
                raise InvalidRequestError(
                    "An encoder-decoder model gives its prompt no log-probabilities; leave out prompt_logprobs.",
                    "prompt_logprobs",
                )
            job.prompt.logprobs = request.prompt_logprobs
        self._search(request, job)
        self._penalties(request.penalties, job)
        self._stops(request.stops, job)
        return job

    def _search(self, request: api.GenerateRequest, job: workers.Job) -> None:
        asked, sampling = request.sampling, job.sampling
        default_width = self._optional.get("num_beams", 1)
        beams = request.HasField("beams") or (default_width > 1 and asked.temperature < GREEDY_BELOW)
        if request.HasField("beams"):
            _refuse_sampling(asked)
        sampling.CopyFrom(_GREEDY if beams else self.default_sampling)
        sampling.MergeFrom(asked)
        if beams or sampling.temperature < GREEDY_BELOW or sampling.top_p == 0:
            sampling.MergeFrom(_GREEDY)
        if sampling.top_k >= self._facts.vocabulary:
            sampling.top_k = 0
        if not sampling.HasField("seed"):
            sampling.seed = random.getrandbits(63)
        if not beams:
            return

        resolved = api.Beams(
            width=max(job.n, default_width),
            length_penalty=self._config.get("length_penalty", 1),
            early_stopping=_EARLY_STOPPING[self._config.get("early_stopping", False)],
        )
        resolved.MergeFrom(request.beams)
        if job.n > resolved.width:
            raise InvalidRequestError(f"n is {job.n}, but the beam width (best_of) is only {resolved.width}.", "n")
        if resolved.width > 1:
            job.beams.CopyFrom(resolved)
        else:
            job.score_length_penalty = resolved.length_penalty

    def _penalties(self, asked: api.Penalties, job: workers.Job) -> None:
        config, penalties = self._config, job.penalties
        penalties.repetition = self._optional.get("repetition_penalty", 1)
        penalties.no_repeat_ngram_size = 0
        if "forced_bos_token_id" in config and self._facts.encoder_decoder:
            penalties.forced_first_token = config["forced_bos_token_id"]
        if not job.HasField("grammar"):
            penalties.no_repeat_ngram_size = config.get("no_repeat_ngram_size", 0)
            if (last := config.get("forced_eos_token_id", [])) != []:
                penalties.forced_last_token = last[0] if isinstance(last, list) else last
        penalties.suppress_tokens.extend(config.get("suppress_tokens", ()))
        for sequence in config.get("bad_words_ids", ()):
            if len(sequence) > 1 or sequence[0] not in self._facts.eos_tokens:
                penalties.bad_sequences.add(ids=sequence)
        penalties.MergeFrom(asked)
        penalties.ClearField("bad_words")
        for word in asked.bad_words:
            for sequence in self._spellings(word):
                if max(sequence) < self._facts.vocabulary:
                    penalties.bad_sequences.add(ids=sequence)

    def _stops(self, asked: api.Stops, job: workers.Job) -> None:
        job.stops.CopyFrom(asked)
        # Only an end token can follow a complete match, so a grammar keeps the model's whatever ignore_eos says.
        if job.HasField("grammar"):
            job.stops.ignore_eos = False
        ends = () if job.stops.ignore_eos else self._facts.eos_tokens
        job.stops.tokens[:] = sorted({*asked.tokens, *ends})
        if job.HasField("grammar") and not job.stops.tokens:
            raise InvalidRequestError(
                "A grammar needs an end token and this model has none; give one in stop_token_ids.", "stop_token_ids"
            )

    def fit(self, request: api.GenerateRequest, job: workers.Job, card: workers.Card) -> None:
        """Sets the output's lengths for the prompt that `job` now has, or refuses what can never fit."""
        length, limit = len(job.prompt.tokens), self._facts.max_model_len
        field = "messages" if request.HasField("chat") else "prompt"
        only_scores = request.HasField("max_tokens") and request.max_tokens == 0
        # What transformers counts towards a length besides the output: the start token, or the prompt.
        before = 1 if self._facts.encoder_decoder else length
        context = limit - before
        if length > limit or (context == 0 and not only_scores):
            raise InvalidRequestError(
                f"The prompt has {length} tokens, which leaves no room in the maximum context length of {limit} "
                "tokens. Shorten it, or set truncate_prompt_tokens.",
                field,
            )
        if request.max_tokens > context:
            raise InvalidRequestError(
                f"max_tokens is {request.max_tokens}, but with a prompt of {length} tokens the maximum context "
                f"length of {limit} tokens leaves room for {context}.",
                "max_tokens",
            )
        room = min(context, _pool_room(request, job, card, field))

        config = self._config
        if request.HasField("max_tokens"):
            job.max_tokens = request.max_tokens
        elif self._facts.encoder_decoder:
            default = config.get("max_new_tokens", config.get("max_length", limit) - before)
            job.max_tokens = min(room, max(default, request.stops.min_tokens))
        else:
            job.max_tokens = room
        if request.stops.min_tokens > job.max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {request.stops.min_tokens}, but max_tokens is {job.max_tokens}.", "min_tokens"
            )
        if not request.stops.HasField("min_tokens"):
            least = 0 if job.HasField("grammar") else config.get("min_new_tokens", config.get("min_length", 0) - before)
            job.stops.min_tokens = max(0, min(least, job.max_tokens))


def _refuse_sampling(asked: api.Sampling) -> None:
    for field, neutral in (
        ("temperature", asked.temperature < GREEDY_BELOW or asked.temperature == 1),
        ("top_k", asked.top_k == 0),
        ("top_p", asked.top_p == 1 or not asked.HasField("top_p")),
        ("min_p", asked.min_p == 0),
    ):
        if not neutral:
            raise InvalidRequestError(f"Beam search does not sample; leave out {field}, or do without beams.", field)


def _pool_room(request: api.GenerateRequest, job: workers.Job, card: workers.Card, field: str) -> int:
    """The output tokens a row that the smallest KV pool has room for."""
    page, length, rows = card.page_tokens, len(job.prompt.tokens), job.beams.width or job.n
    embeddings = sum(-(-image.embeddings // page) * page for image in job.prompt.images)
    if embeddings > card.embedding_tokens:
        raise InvalidRequestError(
            f"The images need {embeddings} embeddings, but the embedding pool holds {card.embedding_tokens}. "
            "Send fewer images, or lower their detail.",
            field,
        )
    pages = card.kv_tokens // page - (-(-length // page) + 1)
    pool = f"the KV pool of {card.kv_tokens} tokens (--kv-cache-tokens)"
    if pages < 0:
        raise InvalidRequestError(f"The prompt has {length} tokens, which do not fit {pool}.", field)
    if card.state_pages:
        states = states_held(rows, job.HasField("beams"))
        pages -= states * card.state_pages
        pool += f" beside {states} recurrent states, each as large as {card.state_pages * page} tokens"
        if pages < 0:
            raise InvalidRequestError(
                f"A prompt of {length} tokens does not fit {pool}. Lower n or the beam width, or shorten the prompt.",
                field if rows == 1 else "n",
            )
    room = pages * page // rows
    wanted = request.max_tokens if request.HasField("max_tokens") else 1
    if wanted > room:
        raise InvalidRequestError(
            f"A prompt of {length} tokens and {rows} x {wanted} output tokens do not fit {pool}, which has room for "
            f"{rows} x {room}. Lower max_tokens, n or the beam width.",
            "max_tokens",
        )
    return room
