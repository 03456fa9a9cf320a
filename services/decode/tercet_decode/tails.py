"""Where the KV of a group's output lies: single-token slots, and each row's list of its ancestors' slots."""

import numpy as np

from tercet_core.pages import Pages, pages_for, slots_of


class Table:
    """Rows of integers that grow a column at a time."""

    def __init__(self, rows: int) -> None:
        self._cells = np.zeros((rows, 32), np.int32)
        self.length = 0

    @property
    def filled(self) -> np.ndarray:
        return self._cells[:, : self.length]

    def append(self, column: list[int] | np.ndarray) -> None:
        if self.length == self._cells.shape[1]:
            self._cells = np.concatenate([self._cells, self._cells], axis=1)
        self._cells[:, self.length] = column
        self.length += 1

    def fork(self, parents: np.ndarray, length: int) -> None:
        """Each row takes its parent's first `length` columns."""
        self._cells[:, :length] = self._cells[parents, :length]

    def keep(self, rows: np.ndarray) -> None:
        self._cells = self._cells[rows]


class Tails(Table):
    def __init__(self, rows: int, pages: list[int]) -> None:
        super().__init__(rows)
        self.pages = pages
        self._free: list[int] = slots_of(pages)[::-1].tolist()
        self._sweep_at = 2 * len(pages)

    def grow(self, pool: Pages, may_take: bool) -> bool:
        """Give each row a slot for one more token. Return False if the pool has no room."""
        rows = len(self._cells)
        if len(self._free) < rows:
            if len(self.pages) >= self._sweep_at or pool.available < pages_for(rows):
                self._sweep()
            needed = pages_for(max(rows - len(self._free), 0))
            if needed > pool.available * may_take:
                return False
            pages = pool.take_fresh(needed)
            self.pages += pages
            self._free += slots_of(pages)[::-1].tolist()
        self.append(self._free[-rows:])
        del self._free[-rows:]
        return True

    def shrink(self, count: int) -> None:
        """Give back a lone row's last slots."""
        self._free += self.filled[0, self.length - count :][::-1].tolist()
        self.length -= count

    def _sweep(self) -> None:
        """Take back the slots that no row descends from. Pages are added only while half of those held are in use."""
        owned = slots_of(self.pages)
        self._free = owned[~np.isin(owned, self.filled)].tolist()
        self._sweep_at = 2 * pages_for(len(owned) - len(self._free))
