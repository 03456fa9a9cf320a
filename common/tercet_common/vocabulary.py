"""What each token spells, as bytes. Output text, stop strings and logprobs all come from this one table."""

import json
import re
from pathlib import Path
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level tokenizers write the other bytes as the characters from U+0100 on.
_TO_LATIN_1 = {256 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
# These name GPT-2's or Qwen2's tokenizer, which would split text by that model's pattern instead of their own. So do
# their twins that were written for code of their own, under types that transformers does not know.
_MISNAMED = ("phi4_multimodal", "hyperclovax_vision_v2", "qwen3_5_text", "qwen3_5_moe_text")


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer for a checkpoint, none of whose code is run."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    config = PreTrainedConfig.get_config_dict(folder)[0]
    if "llm_cfg" in config:  # VILA keeps its language model in a folder, and adds its image marker as it loads
        tokenizer = load_tokenizer(folder / "llm")
        tokenizer.add_tokens(["<image>"], special_tokens=True)
        return tokenizer
    kind = config.get("model_type")
    if kind not in CONFIG_MAPPING or kind in _MISNAMED:
        return PreTrainedTokenizerFast.from_pretrained(folder)  # tokenizer.json as it is
    # Where mistral-common is installed, it would take over Mistral's checkpoints, and has no `backend_tokenizer`.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


class Vocabulary:
    """Built from a `tokenizers.Tokenizer`, which transformers' tokenizers have as `backend_tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        added = tokenizer.get_added_tokens_decoder()
        # An added token is decoded in its normalized form, which the vocabulary does not list.
        texts = {token: text for text, token in tokenizer.get_vocab().items()}
        texts |= {token: tokenizer.id_to_token(token) for token in added}

        self.pieces = [b""] * (max(texts) + 1)
        for token, text in texts.items():
            if not decoder:
                piece = f" {text}".encode()
            elif "ByteLevel" in steps:
                piece = text.encode() if token in added else text.translate(_TO_LATIN_1).encode("latin-1", "replace")
            elif "ByteFallback" in steps and (byte := _BYTE_TOKEN.fullmatch(text)):
                piece = bytes.fromhex(byte[1])
            else:
                piece = text.replace("\u2581", " ").encode()
            self.pieces[token] = piece

        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.plain_pieces = [b"" if token in self.special else piece for token, piece in enumerate(self.pieces)]
        # Such a tokenizer puts a space before a text, which decoding takes off again.
        prepends = steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        self.leading_space = prepends or "Strip" in steps or not decoder

    def spelling(self, skip_special: bool) -> list[bytes]:
        return self.plain_pieces if skip_special else self.pieces

    def widen(self, size: int) -> None:
        """Lets ids up to `size` that the tokenizer lacks spell nothing."""
        for pieces in (self.pieces, self.plain_pieces):
            pieces += [b""] * (size - len(pieces))
