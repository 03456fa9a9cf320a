"""Where each row stands in its grammar, and which tokens may follow."""

import os
import time
from collections.abc import Sequence

import numpy as np
import torch
from xgrammar import BatchGrammarMatcher, CompiledGrammar, GrammarMatcher

from tercet_common.errors import InternalError, InvalidRequestError
from tercet_decode.grammars.builder import MAX_MASK_SECONDS, SLOW_MASKS, TOO_SLOW

# xgrammar starts its threads anew in each call, which pays only with many rows to a thread.
_ROWS_A_THREAD = 16
_MOST_THREADS = min(len(os.sched_getaffinity(0)) // 2, 8) or 1
_MOST_SPELLINGS = 32
_MOST_STEP_SECONDS = 2
_BATCHES = [BatchGrammarMatcher(max_threads=max(threads, 1)) for threads in range(_MOST_THREADS + 1)]


class Matchers:
    """The rows of one request. A stop token is allowed where the grammar is complete, and nowhere else."""

    def __init__(
        self, compiled: CompiledGrammar, rows: int, stop_tokens: Sequence[int], counts_tokens: bool = False
    ) -> None:
        """`counts_tokens` says that a rule may have a `max_tokens`."""
        self._counts_tokens = counts_tokens
        self.rows = [GrammarMatcher(compiled, override_stop_tokens=list(stop_tokens) or None) for _ in range(rows)]
        self._bits = torch.empty(1, -(-compiled.tokenizer_info.vocab_size // 32), dtype=torch.int32)
        self._slow = 0

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """The new row i is the old row `parents[i]` after `tokens[i]`."""
        heirs = {parent: row for row, parent in enumerate(parents)}
        old = self.rows
        self.rows = [old[parent] if heirs[parent] == row else old[parent].fork() for row, parent in enumerate(parents)]
        for matcher, token in zip(self.rows, tokens, strict=True):
            if not self.accept(matcher, token):
                raise InternalError(f"token {token} was chosen, but the grammar does not allow it")

    def accept(self, matcher: GrammarMatcher, token: int) -> bool:
        """xgrammar closes a rule that has used up its tokens only as it makes a mask, which drafts and resumed output
        would go without."""
        if self._counts_tokens:
            fill_masks([matcher], self._bits)
        return matcher.accept_token(token)

    def fill_timed(self, matchers: Sequence[GrammarMatcher], bitmask: torch.Tensor) -> None:
        """`fill_masks` for rules that a user wrote, whose slow part may lie past the reach of the compiler's trial."""
        start = time.thread_time()
        for row, matcher in enumerate(matchers):
            before = time.thread_time()
            fill_masks([matcher], bitmask[row : row + 1])
            self._slow += time.thread_time() - before > MAX_MASK_SECONDS
            if self._slow > SLOW_MASKS:
                raise InvalidRequestError(f"The grammar cannot be used: {TOO_SLOW}.", "grammar")
            if time.thread_time() - start > _MOST_STEP_SECONDS:
                raise InvalidRequestError(
                    f"Following the grammar takes more than {_MOST_STEP_SECONDS} s a step. Lower n or the beam width.",
                    "grammar",
                )

    def forced_token(self, matcher: GrammarMatcher, pieces: Sequence[bytes]) -> int | None:
        """The longest token that may follow, if all the others spell a start of it.

        xgrammar's own jump-forward has no limit: on `root ::= "a" root` it runs until memory ends.
        """
        fill_masks([matcher], self._bits)
        words = self._bits.numpy()[0]
        if np.count_nonzero(words) > _MOST_SPELLINGS:
            return None
        places = words.nonzero()[0]
        bits = np.unpackbits(words[places].view(np.uint8), bitorder="little").nonzero()[0]
        spellings = {pieces[token]: token for token in (places[bits // 32] * 32 + bits % 32).tolist()}
        longest = max(spellings, key=len, default=b"")
        return spellings[longest] if longest and all(map(longest.startswith, spellings)) else None


def fill_masks(matchers: Sequence[GrammarMatcher], bitmask: torch.Tensor) -> None:
    """In `bitmask`, int32 [matchers, ceil(width / 32)] on the host, sets the bit of each token that may follow."""
    batch = _BATCHES[min(len(matchers) // _ROWS_A_THREAD, _MOST_THREADS)]
    # As an array, pinned memory is plain host memory to xgrammar.
    batch.batch_fill_next_token_bitmask(list(matchers), bitmask.numpy())
