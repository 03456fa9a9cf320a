"""Turns a choice's tokens into text, piece by piece, without ever taking text back."""

import bisect
import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass


def overhang[Text: (bytes, str)](text: Text, marks: Sequence[Text]) -> int:
    """The length of the longest end of `text` that begins one of `marks`, which are sorted, without completing it.

    Ends are tried longest first, so a caller that keeps only the overhang passes each place of a stream once.
    """
    for length in range(min(len(text), max(map(len, marks)) - 1), 0, -1):
        end = text[-length:]
        following = bisect.bisect_right(marks, end)
        if following < len(marks) and marks[following].startswith(end):
            return length
    return 0


@dataclass(frozen=True, slots=True)
class TextRules:
    """What all choices of a request share."""

    pieces: Sequence[bytes]
    stop_strings: Sequence[bytes] = ()
    stop_tokens: Collection[int] = ()
    include_stop: bool = False
    strip_space: bool = False


class TextStream:
    """Decode decides when a choice stops. This holds back what may be part of the stop string, and cuts there."""

    __slots__ = ("_held", "_rules", "_stops", "_strip_space", "_unfinished", "pieces", "stop_string")

    def __init__(self, rules: TextRules) -> None:
        self.pieces = rules.pieces
        self.stop_string = b""  # The one that `finish` has cut at.
        self._rules = rules
        self._stops = sorted(rules.stop_strings)
        self._strip_space = rules.strip_space
        self._held = b""  # May begin a stop string.
        self._unfinished = b""  # Begins a character.

    def push(self, tokens: Sequence[int]) -> str:
        data = self._spell(tokens)
        if self._stops:
            cut = len(data) - overhang(data, self._stops)
            data, self._held = data[:cut], data[cut:]
        return self._decode(data, final=False)

    def finish(self, tokens: Sequence[int], stopped: bool) -> str:
        """The rest of the text. If the choice `stopped`, it was at the last of these tokens."""
        rules = self._rules
        data = self._spell(tokens)
        if not tokens:
            return self._decode(data, final=True)
        last = len(data) - len(self.pieces[tokens[-1]])
        end = len(data)
        if tokens[-1] in rules.stop_tokens:
            end = end if rules.include_stop else last
        elif stopped:
            # A stop string that ends before the last token came before min_tokens, and stays.
            found = [(data.find(stop, max(0, last - len(stop) + 1)), len(stop)) for stop in rules.stop_strings]
            start, length = min((match for match in found if match[0] >= 0), default=(end, 0))
            self.stop_string = data[start : start + length]
            end = start + length if rules.include_stop else start
        return self._decode(data[:end], final=True)

    def _spell(self, tokens: Sequence[int]) -> bytes:
        pieces = self.pieces
        return self._held + b"".join([pieces[token] for token in tokens])

    def _decode(self, data: bytes, final: bool) -> str:
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._unfinished = data[used:]
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text
