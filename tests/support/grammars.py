"""Grammars compiled in this process for the small models' tokenizer, walks through them, and random schemas."""

import functools
import json

import numpy as np
import torch
import transformers as hf

from tercet_common.vocabulary import Vocabulary
from tercet_decode.grammars import Matchers, fill_masks
from tercet_decode.grammars.builder import Builder
from tercet_proto import inference_pb2 as api
from tests.support.models import LOGITS_WIDTH, model_folder


@functools.cache
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(model_folder("llama"))


@functools.cache
def vocabulary():
    return Vocabulary(tokenizer().backend_tokenizer)


def pieces():
    return vocabulary().pieces


@functools.cache
def _builder():
    return Builder(vocabulary(), LOGITS_WIDTH)


def build(**kind):
    """A Grammar's one field. Schemas and structural tags may be given as objects."""
    for name in {"json_schema", "structural_tag"} & kind.keys():
        kind[name] = kind[name] if isinstance(kind[name], str) else json.dumps(kind[name])
    return _builder().build(api.Grammar(**kind))


def allowed(matchers):
    """[rows, width] of bool."""
    bits = torch.zeros(len(matchers.rows), LOGITS_WIDTH // 32, dtype=torch.int32)
    fill_masks(matchers.rows, bits)
    return np.unpackbits(bits.numpy().view(np.uint8), axis=1, bitorder="little").astype(bool)


def after(compiled, text, stops=None):
    """The matchers after a text or a list of tokens, or None if a mask forbids one of them."""
    matchers = Matchers(compiled, 1, stops or [tokenizer().eos_token_id])
    for token in tokenizer().encode(text) if isinstance(text, str) else text:
        if not allowed(matchers)[0, token]:
            return None
        matchers.advance([0], [token])
    return matchers


def accepts(compiled, text):
    matchers = after(compiled, text)
    return bool(matchers and allowed(matchers)[0, tokenizer().eos_token_id])


def walks(compiled, count, seed=0, steps=200, closing=30):
    """The texts of those of `count` random walks that reach an end, with punctuation `closing` times as likely."""
    random, end = np.random.default_rng(seed), tokenizer().eos_token_id
    weights = np.ones(LOGITS_WIDTH)
    weights[[token for token, piece in enumerate(pieces()) if piece in b'"]},\\0' or token == end]] = closing
    matchers, texts, done = Matchers(compiled, count, [end]), [b""] * count, []
    for _ in range(steps):
        masks = allowed(matchers)
        assert masks.any(axis=1).all(), f"A dead end after {texts[masks.any(axis=1).argmin()]}"
        tokens = (masks * weights / random.exponential(size=masks.shape)).argmax(axis=1).tolist()
        done += [text.decode() for text, token in zip(texts, tokens, strict=True) if token == end]
        if not (rows := [row for row, token in enumerate(tokens) if token != end]):
            break
        texts = [texts[row] + pieces()[tokens[row]] for row in rows]
        matchers.advance(rows, [tokens[row] for row in rows])
    return done


_VALUES = [None, True, False, 0, 1, 1.0, -3, 2.5, "", "a", "ab", 'q"\n', "中😀", [], [1], {}, {"a": 1}]
_PATTERNS = ["^a", "b$", "^[a-c]+$", r"^\d{2,3}$", r'^["\\\n]+$', r"^[^a]\W$", "^(?!a).{1,3}$", "^(é|中)*$", r"^\S\s"]


def random_schema(draw, depth):
    def inner():
        return random_schema(draw, depth - 1) if depth else draw.choice([True, False, {}, {"type": "integer"}])

    def several():
        return [inner() for _ in range(draw.randint(1, 3))]

    def bound():
        return draw.choice([0, 1, -1, 7, 100, -25, 0.5, -0.25, 9.99, 1e-3])

    def count():
        return draw.randint(0, 3)

    keywords = {
        "string": {"pattern": lambda: draw.choice(_PATTERNS), "minLength": count, "maxLength": count},
        "number": {
            **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound),
            "multipleOf": lambda: draw.choice([2, 3, 10]),
        },
        "array": {"items": inner, "prefixItems": several, "minItems": count, "maxItems": count},
        "object": {
            "properties": lambda: {key: inner() for key in draw.sample(["a", "ab", 'q"', "é"], count())},
            "required": lambda: draw.sample(["a", "ab", "b"], count()),
            "additionalProperties": inner,
            "patternProperties": lambda: {pattern: inner() for pattern in draw.sample(_PATTERNS, count())},
            "propertyNames": lambda: draw.choice([{"maxLength": 1}, {"enum": ["a", "b"]}, {"pattern": "^a"}]),
            "minProperties": count,
            "maxProperties": count,
        },
    }
    anywhere = {
        **dict.fromkeys(["anyOf", "allOf", "oneOf"], several),
        "not": inner,
        "enum": lambda: draw.sample(_VALUES, 4),
        "const": lambda: draw.choice(_VALUES),
        "uniqueItems": lambda: True,
        "$ref": lambda: draw.choice(["#", "#/$defs/shared"]),
    }
    kind = draw.choice([*keywords, "object", "integer", "boolean", "null"])
    schema = {"type": draw.choice([kind, kind, kind, sorted({kind, "null"})])} if draw.random() < 0.8 else {}
    own = keywords.get("number" if kind == "integer" else kind, {})
    schema |= {keyword: make() for keyword, make in own.items() if draw.random() < 0.35}
    return schema | {keyword: make() for keyword, make in anywhere.items() if draw.random() < 0.06}
