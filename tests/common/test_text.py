import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer

from tercet_common.text import TextRules, TextStream, overhang
from tercet_common.vocabulary import Vocabulary
from tests.support.models import SMOLLM, SMOLVLM, model_folder

SAMPLE = "Hello, wörld!  It's 12.5 °C\n\tin 東京 🙂👍🏽 \\n <b>"


def sentencepiece():
    """As Llama 2 and Mistral have: a leading space, and a token for each byte."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Helo", "▁H", "ll"]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "H"), ("l", "l")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.add_tokens(["▁▁▁", "<b>"])
    return tokenizer


@pytest.fixture(scope="module", params=["sentencepiece", "words", SMOLLM, SMOLVLM, "google-t5/t5-small"])
def tokenizer(request):
    if request.param == "sentencepiece":
        return sentencepiece()
    if request.param == "words":
        words = tokenizers.Tokenizer(models.WordLevel({"?": 0, "in": 1, "cat": 2}, "?"))
        words.add_special_tokens(["<s>"])
        return words
    return AutoTokenizer.from_pretrained(model_folder(request.param)).backend_tokenizer


def in_pieces(rules, tokens, rng, stopped=False):
    stream, texts, done = TextStream(rules), [], 0
    while (end := done + rng.randint(1, 3)) < len(tokens):
        texts.append(stream.push(tokens[done:end]))
        done = end
    return "".join([*texts, stream.finish(tokens[done:], stopped)])


@pytest.mark.parametrize("skip_special", [True, False])
def test_tokens_spell_what_the_tokenizer_decodes(tokenizer, skip_special):
    vocabulary, rng = Vocabulary(tokenizer), random.Random(0)
    rules = TextRules(vocabulary.spelling(skip_special), strip_space=vocabulary.leading_space)
    whole = [token for token, piece in enumerate(vocabulary.pieces) if piece.decode(errors="ignore").encode() == piece]
    if isinstance(tokenizer.decoder, decoders.ByteLevel):  # The others replace broken characters byte by byte.
        whole = range(len(vocabulary.pieces))
    for _ in range(300):
        tokens = tokenizer.encode(SAMPLE[rng.randrange(20) :]).ids + rng.choices(whole, k=20)
        tokens.insert(rng.randrange(len(tokens) - 20, len(tokens)), rng.choice(sorted(vocabulary.special)))
        assert in_pieces(rules, tokens, rng) == tokenizer.decode(tokens, skip_special_tokens=skip_special)


@pytest.mark.parametrize("include", [False, True])
def test_text_ends_at_the_first_stop_string_after_min_tokens_however_it_is_cut(include):
    rng = random.Random(1)
    pieces = [b"a", b"b", b"ab", b"bba", b"c", b"", b"\xc3", b"\xa9", b"\xa9a"]
    stopped_runs = 0
    for _ in range(3000):
        stops = ["".join(rng.choices("abé", k=rng.randint(1, 4))).encode() for _ in range(rng.randint(1, 3))]
        tokens, data, cut, least = [], b"", None, rng.choice([0, 0, 5])
        while len(tokens) < 12 and cut is None:
            tokens.append(rng.randrange(len(pieces)))
            old, data = len(data), data + pieces[tokens[-1]]
            matches = [(i, i + len(s)) for s in stops for i in range(len(data)) if data.startswith(s, i)]
            if len(tokens) >= least:
                cut = min((match for match in matches if match[1] > old), default=None)
        expected = (data[: cut[include]] if cut else data).decode(errors="replace")
        stopped_runs += bool(cut)
        assert in_pieces(TextRules(pieces, stops, include_stop=include), tokens, rng, bool(cut)) == expected
    assert 500 < stopped_runs < 2500


def test_only_what_may_begin_a_stop_string_is_held_back():
    stream = TextStream(TextRules([b"one E", b"N", b"ough"], [b"END"]))
    assert [stream.push([0]), stream.push([1]), stream.push([2])] == ["one ", "", "ENough"]
    assert overhang("aab", ["abc", "b"]) == 2


def test_a_stop_token_adds_no_text_and_frees_a_near_miss():
    stream = TextStream(TextRules([b"so E", b"ND"], [b"END"], stop_tokens={1}))
    assert stream.push([0]) + stream.finish([1], stopped=True) == "so E"
