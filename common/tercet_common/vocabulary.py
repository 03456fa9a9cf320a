"""What each token spells, as bytes. Output text, stop strings and logprobs all come from this one table."""

import json
import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level tokenizers write the other bytes as the characters from U+0100 on.
_TO_LATIN_1 = {256 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Vocabulary:
    """Built from a `tokenizers.Tokenizer`, which transformers' tokenizers have as `backend_tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        added = tokenizer.get_added_tokens_decoder()
        ids = tokenizer.get_vocab()

        self.pieces = [b""] * (max(ids.values()) + 1)
        for text, token in ids.items():
            if token in added:
                self.pieces[token] = (
                    text.replace("\u2581", " ").encode() if text.strip("\u2581") == "" else text.encode()
                )
            elif "ByteLevel" in steps:
                self.pieces[token] = text.translate(_TO_LATIN_1).encode("latin-1", "replace")
            elif "ByteFallback" in steps and (byte := _BYTE_TOKEN.fullmatch(text)):
                self.pieces[token] = bytes.fromhex(byte[1])
            else:
                self.pieces[token] = text.replace("\u2581", " ").encode()

        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.plain_pieces = [b"" if token in self.special else piece for token, piece in enumerate(self.pieces)]
        # Such a tokenizer puts a space before a text, which decoding takes off again.
        self.leading_space = "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"

    def spelling(self, skip_special: bool) -> list[bytes]:
        return self.plain_pieces if skip_special else self.pieces

    def widen(self, size: int) -> None:
        """Lets ids up to `size` that the tokenizer lacks spell nothing."""
        for pieces in (self.pieces, self.plain_pieces):
            pieces += [b""] * (size - len(pieces))
