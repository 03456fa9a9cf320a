"""The stated limits of a request, and the checks that need nothing but the request and the model's facts."""

import json
import math
from collections.abc import Collection
from typing import Any, NoReturn

from tercet_common.errors import InvalidRequestError, NotFoundError
from tercet_common.settings import MAX_WIDTH, Settings
from tercet_proto import inference_pb2 as api

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_BYTES = 1024
MAX_STOP_TOKENS = 1024
MAX_BAD_SEQUENCES = 4096
MAX_BAD_LENGTH = 256
MAX_NGRAM = 64
MAX_LABEL = 1024
MAX_PROCESSORS = 16
MAX_MESSAGES = 8192
MAX_PARTS = 32768
MAX_TOOLS = 256
MAX_JSON_CHARACTERS = 1 << 20
MAX_CALL_CHARACTERS = 4 << 20
MAX_JSON_DEPTH = 64


def at_most(count: int, limit: int, field: str, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{field} has {count} {unit}; the limit is {limit}.", field)


def within(value: float, low: float, high: float, field: str) -> None:
    if not low <= value <= high:  # NaN fails too.
        raise InvalidRequestError(f"{field} must be from {low} to {high}, not {value}.", field)


def known_tokens(tokens: Collection[int], vocabulary: int, field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary:
            raise InvalidRequestError(f"{field} holds token id {token}; ids go from 0 to {vocabulary - 1}.", field)


def parse_json(text: str, field: str) -> Any:
    """Strict JSON, within the limits of size and depth."""
    at_most(len(text), MAX_JSON_CHARACTERS, field, "characters")
    too_deep = InvalidRequestError(f"{field} is nested more than {MAX_JSON_DEPTH} levels deep.", field)
    try:
        value = json.loads(text, parse_constant=_not_json)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Refuses lone surrogates and 1e999.
    except ValueError as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}.", field) from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [node for node in level if isinstance(node, dict | list)]
        if not level:
            return value
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
    raise too_deep


def parse_object(text: str, field: str) -> dict[str, Any]:
    value = parse_json(text, field) if text else {}
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field} must be a JSON object.", field)
    return value


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def check_request(request: api.GenerateRequest, settings: Settings, vocabulary: int) -> None:
    """Everything but the input, which is checked as it is tokenized."""
    if request.model and request.model != settings.name:
        raise NotFoundError(f"The model {request.model[:200]!r} is not served here; {settings.name!r} is.", "model")
    at_most(len(request.request_id), MAX_LABEL, "request_id", "characters")
    if not request.request_id.isprintable():
        raise InvalidRequestError("request_id must not hold control characters.", "request_id")
    at_most(len(request.cache_salt), MAX_LABEL, "cache_salt", "characters")
    if request.HasField("n"):
        within(request.n, 1, MAX_WIDTH, "n")
    if request.HasField("truncate_prompt_tokens") and not request.truncate_prompt_tokens:
        raise InvalidRequestError("truncate_prompt_tokens must be at least 1.", "truncate_prompt_tokens")
    within(request.logprobs, 0, min(MAX_LOGPROBS, vocabulary), "logprobs")
    within(request.prompt_logprobs, 0, min(MAX_LOGPROBS, vocabulary), "prompt_logprobs")
    at_most(len(request.logits_processors), MAX_PROCESSORS, "logits_processors", "names")
    for name in request.logits_processors:
        if name not in settings.logits_processor:
            known = ", ".join(settings.logits_processor) or "none"
            raise InvalidRequestError(
                f"No logits processor is named {name[:200]!r}. Registered with --logits-processor: {known}.",
                "logits_processors",
            )
    _check_sampling(request.sampling)
    if request.HasField("beams"):
        _check_beams(request.beams)
    if request.HasField("penalties"):
        _check_penalties(request.penalties, vocabulary)
    if request.HasField("stops"):
        _check_stops(request.stops, vocabulary)
    if request.grammar.WhichOneof("kind") == "choice" and not request.grammar.choice.texts:
        raise InvalidRequestError("choice needs at least one text.", "choice")


def _check_sampling(sampling: api.Sampling) -> None:
    within(sampling.temperature, 0, 1_000_000, "temperature")
    within(sampling.top_p, 0, 1, "top_p")
    within(sampling.min_p, 0, 1, "min_p")


def _check_beams(beams: api.Beams) -> None:
    if beams.HasField("width") and not 1 <= beams.width <= MAX_WIDTH:
        raise InvalidRequestError(f"The beam width (best_of) must be from 1 to {MAX_WIDTH}.", "best_of")
    within(beams.length_penalty, -10, 10, "length_penalty")
    if beams.early_stopping not in api.Beams.EarlyStopping.values():
        raise InvalidRequestError(f"early_stopping has no mode {beams.early_stopping}.", "early_stopping")


def _check_penalties(penalties: api.Penalties, vocabulary: int) -> None:
    if penalties.HasField("repetition"):
        within(penalties.repetition, 0.001, 1000, "repetition_penalty")
    within(penalties.presence, -2, 2, "presence_penalty")
    within(penalties.frequency, -2, 2, "frequency_penalty")
    within(penalties.no_repeat_ngram_size, 0, MAX_NGRAM, "no_repeat_ngram_size")
    for field, tokens in (
        ("logit_bias", penalties.logit_bias),
        ("suppress_tokens", penalties.suppress_tokens),
        ("allowed_token_ids", penalties.allowed_tokens),
        ("forced_first_token", [penalties.forced_first_token]),
        ("forced_last_token", [penalties.forced_last_token]),
    ):
        at_most(len(tokens), vocabulary, field, "tokens")
        known_tokens(tokens, vocabulary, field)
    for bias in penalties.logit_bias.values():
        if bias != -math.inf:
            within(bias, -100, 100, "logit_bias")
    at_most(len(penalties.bad_words) + len(penalties.bad_sequences), MAX_BAD_SEQUENCES, "bad_words", "entries")
    for entry in (*penalties.bad_words, *(sequence.ids for sequence in penalties.bad_sequences)):
        if not 1 <= len(entry) <= MAX_BAD_LENGTH:
            raise InvalidRequestError(
                f"Each of bad_words must have from 1 to {MAX_BAD_LENGTH} characters or tokens.", "bad_words"
            )
    for sequence in penalties.bad_sequences:
        known_tokens(sequence.ids, vocabulary, "bad_words")


def _check_stops(stops: api.Stops, vocabulary: int) -> None:
    at_most(len(stops.strings), MAX_STOP_STRINGS, "stop", "strings")
    for string in stops.strings:
        if not 1 <= len(string.encode()) <= MAX_STOP_BYTES:
            raise InvalidRequestError(f"Each stop string must have from 1 to {MAX_STOP_BYTES} bytes.", "stop")
    at_most(len(stops.tokens), MAX_STOP_TOKENS, "stop_token_ids", "tokens")
    known_tokens(stops.tokens, vocabulary, "stop_token_ids")
