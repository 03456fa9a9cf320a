"""Marks what a client wrote wherever it could be read as a control token, before or after the template's edits."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from tercet_common.text import overhang
from tercet_router.tokenizer import HARD, SOFT, Tokenizer


class Escaper:
    def __init__(self, tokenizer: Tokenizer, controls: Iterable[int], replaced: Collection[tuple[str, str]]) -> None:
        """`replaced` has words and what the template puts in their place.

        A word is marked too if it becomes a control token, or where deleting it could join a token's halves.
        """
        names = [(tokenizer.name(token), token) for token in controls]
        names += [(word, token) for word, new in replaced for name, token in names if name in new]
        self._names = sorted(name for name, _ in names)
        self._groups = defaultdict(list)  # By their first two characters, which most texts lack.
        for name, token in names:
            self._groups[name[:2]].append((name, token))
        self._marked = functools.cache(tokenizer.marked)
        self._deleted = [word for word, new in replaced if not new]
        self._begun = re.compile("|".join(rf"{re.escape(first)}\S+" for first in {head[0] for head in self._groups}))
        # Templates tell the switch /think from the tag </think>, whose halves make no token.
        # A word at the end of a run has no second half to join.
        words = "|".join(rf"(?!(?<=<){word}>){word}(?=\S)" for word in map(re.escape, self._deleted))
        self._inside = re.compile(f"(?<=.)(?={words}).")

    def __call__(self, text: str) -> str:
        text = text.replace(SOFT, "").replace(HARD, "")
        for head, group in self._groups.items():
            if head in text:
                for control, token in group:
                    if control in text:
                        text = text.replace(control, self._marked(control, token))
        if any(word in text for word in self._deleted):
            text = self._begun.sub(lambda rest: self._inside.sub(lambda first: first[0] + SOFT, rest[0]), text)
        return text

    def seal(self, escaped: str) -> str:
        """For a text that the template may trim and join to another: no control token runs on past its end."""
        solid = escaped.rstrip()
        if not solid or not self._names:
            return escaped
        last = solid.rsplit(maxsplit=1)[-1]
        unfinished = overhang(last, self._names) or (self._deleted and self._begun.search(last))
        return solid + HARD + escaped[len(solid) :] if unfinished else escaped
