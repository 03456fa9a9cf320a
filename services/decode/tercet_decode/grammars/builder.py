"""What runs in a helper process: from a request's grammar to xgrammar's compiled form."""

import json
import re
import resource
import time
from typing import Any

import numpy as np
import orjson
import psutil
import xgrammar

from tercet_common.errors import InvalidRequestError
from tercet_common.vocabulary import Vocabulary
from tercet_decode.grammars.automata import determinize, whole
from tercet_decode.grammars.ebnf import checked
from tercet_decode.grammars.rules import Rule, literal, one_of, states_of, to_ebnf
from tercet_decode.grammars.schemas import schema_rule
from tercet_decode.grammars.tags import TagRewriter, spell_for_tags
from tercet_proto import inference_pb2

MAX_COMPILED_BYTES = 128 << 20
MAX_MASK_SECONDS = 0.1
SLOW_MASKS = 2  # are forgiven
TOO_SLOW = (
    f"following it takes more than {MAX_MASK_SECONDS:g} s a token; make it less ambiguous, "
    "or write its long repeats as a regex"
)
_MEMORY_BYTES = 4 << 30
_TRIAL_STEPS = 24
# Nothing follows a whole output. Saying so spares every mask the tokens that would run on past its end.
_NOTHING = [literal("\U0010ffff")]


def describe_tokens(vocabulary: Vocabulary, width: int) -> dict[str, xgrammar.TokenizerInfo]:
    """Tokens that spell nothing, and the padding up to `width`, match nothing. Stop tokens come with each request."""
    return {
        name: xgrammar.TokenizerInfo(pieces[:width], vocab_size=width, stop_token_ids=[])
        for name, pieces in (("plain", vocabulary.plain_pieces), ("tagged", spell_for_tags(vocabulary)))
    }


class Builder:
    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._plain, self._tagged = (
            xgrammar.GrammarCompiler(tokens, max_threads=1, cache_enabled=False)
            for tokens in describe_tokens(vocabulary, width).values()
        )
        self._tags = TagRewriter([vocabulary.pieces[token].decode() for token in vocabulary.special])
        self._width = width
        determinize([r"[\D\W\S]"])  # Tabulates these classes once for all helpers.

    def build(self, grammar: inference_pb2.Grammar) -> xgrammar.CompiledGrammar:
        field = grammar.WhichOneof("kind") or "grammar"
        try:
            compiled = self._compile(grammar)
            if compiled.memory_size_bytes > MAX_COMPILED_BYTES:
                raise ValueError(f"it compiles to more than {MAX_COMPILED_BYTES >> 20} MiB")
            self._try_out(compiled)
        except (RecursionError, MemoryError):
            raise InvalidRequestError(f"{field} is too large or too deeply nested.", field) from None
        except (RuntimeError, ValueError, re.error) as error:
            cause = re.sub(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?", "", str(error)).strip()
            raise InvalidRequestError(f"{field} cannot be used: {cause[:500].rstrip('.')}.", field) from None
        return compiled

    def _compile(self, grammar: inference_pb2.Grammar) -> xgrammar.CompiledGrammar:
        match grammar.WhichOneof("kind"):
            case "json_object":
                rule = schema_rule({"type": "object"})
            case "json_schema":
                rule = schema_rule(_parse(grammar.json_schema))
            case "regex":
                rule = _regex_rule(grammar.regex)
            case "choice":
                rule = Rule([[literal(text)] for text in dict.fromkeys(grammar.choice.texts)])
            case "ebnf":
                return self._plain.compile_grammar(checked(grammar.ebnf))
            case _:
                tag = self._tags.rewrite(_parse(grammar.structural_tag))
                return self._tagged.compile_structural_tag(json.dumps(tag, ensure_ascii=False))
        return self._plain.compile_grammar(to_ebnf(rule))

    def _try_out(self, compiled: xgrammar.CompiledGrammar) -> None:
        """Masks are made in the step loop, where a grammar that is slow to follow would hold up every request."""
        matcher, random = xgrammar.GrammarMatcher(compiled), np.random.default_rng(0)
        mask = xgrammar.allocate_token_bitmask(1, self._width)
        words, slow = mask.numpy()[0], 0
        for step in range(_TRIAL_STEPS):
            start = time.process_time()
            matcher.fill_next_token_bitmask(mask)
            slow += time.process_time() - start > MAX_MASK_SECONDS
            if slow > SLOW_MASKS:
                raise ValueError(TOO_SLOW)
            if not len(places := words.nonzero()[0]):
                if step == 0 and not matcher.is_completed():
                    raise ValueError("no token can begin its output")
                return
            place = int(places[random.integers(len(places))])
            matcher.accept_token(32 * place + (int(words[place]) & 0xFFFFFFFF).bit_length() - 1)


def start_helper(vocabulary: Vocabulary, width: int) -> Any:
    """The sandbox's factory. Its function takes a serialised Grammar."""
    builder = Builder(vocabulary, width)
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    if hard == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES, hard))

    def serve(source: bytes) -> str:
        return builder.build(inference_pb2.Grammar.FromString(source)).serialize_json()

    return serve


def _parse(text: str) -> Any:
    try:
        orjson.loads(text)  # The stricter of the two: no NaN and no half of a surrogate pair.
    except orjson.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    return json.loads(text)  # This one keeps integers past 64 bits.


def _regex_rule(expression: str) -> Rule:
    automaton = determinize([whole(expression)])
    characters, least, most = automaton.as_repeat() or ((), 0, None)
    if most is None or most - least < 128:
        return states_of(automaton, lookahead=_NOTHING)[0]
    # Each state costs a pass over the vocabulary, so xgrammar counts a long repeat instead.
    unlimited = determinize([whole(f"{one_of(characters)}{{{least},}}")])
    return Rule([[states_of(unlimited, lookahead=_NOTHING)[0]]], f"[max_chars={most}]")
