"""What runs in a helper process: from a request's grammar to xgrammar's compiled form."""

import json
from pathlib import Path

import xgrammar
from transformers import AutoTokenizer

from tercet_common.errors import InvalidRequestError
from tercet_common.vocabulary import Vocabulary
from tercet_proto import inference_pb2


def describe_tokens(pieces: list[bytes], width: int) -> xgrammar.TokenizerInfo:
    """Tokens that spell nothing, and the padding up to `width`, match nothing. Stop tokens come with each request."""
    return xgrammar.TokenizerInfo(pieces[:width], vocab_size=width, stop_token_ids=[])


class Builder:
    def __init__(self, folder: Path, width: int) -> None:
        vocabulary = Vocabulary(AutoTokenizer.from_pretrained(folder).backend_tokenizer)
        self._spellings = {False: vocabulary.plain_pieces, True: vocabulary.pieces}
        self._plain, self._tagged = (
            xgrammar.GrammarCompiler(describe_tokens(pieces, width), max_threads=1, cache_limit_bytes=64 << 20)
            for pieces in self._spellings.values()
        )

    def __call__(self, source: bytes | None) -> str | dict[bool, list[bytes]]:
        if source is None:
            return self._spellings
        grammar = inference_pb2.Grammar.FromString(source)
        field = grammar.WhichOneof("kind") or "grammar"
        try:
            return self._compile(grammar).serialize_json()
        except (RuntimeError, ValueError) as error:
            raise InvalidRequestError(f"{field}: {error}", field) from None

    def _compile(self, grammar: inference_pb2.Grammar) -> xgrammar.CompiledGrammar:
        match grammar.WhichOneof("kind"):
            case "json_object":
                return self._plain.compile_json_schema({"type": "object"}, max_whitespace_cnt=16)
            case "json_schema":
                return self._plain.compile_json_schema(grammar.json_schema, max_whitespace_cnt=16)
            case "regex":
                return self._plain.compile_regex(grammar.regex)
            case "ebnf":
                return self._plain.compile_grammar(grammar.ebnf)
            case "choice":
                texts = (json.dumps(text, ensure_ascii=False) for text in grammar.choice.texts)
                return self._plain.compile_grammar("root ::= " + " | ".join(texts))
        tag = json.loads(grammar.structural_tag)
        if "structures" in tag:
            items = [xgrammar.StructuralTagItem(**item) for item in tag["structures"]]
            return self._tagged.compile_structural_tag(items, tag["triggers"])
        return self._tagged.compile_structural_tag({"type": "structural_tag", **tag})
