"""A stage that only so many requests may be in at once. The others wait their turn."""

from collections import OrderedDict
from typing import Protocol


class Waiter(Protocol):
    def advance(self) -> None: ...


class Gate:
    def __init__(self, room: int) -> None:
        self._room = room
        self._inside: set[Waiter] = set()
        self._queue: OrderedDict[Waiter, None] = OrderedDict()
        self._calling = False

    def enter(self, waiter: Waiter) -> bool:
        """If not now, its `advance` is called once it is inside."""
        if waiter not in self._inside:
            if self._queue or len(self._inside) >= self._room:
                self._queue[waiter] = None
                return False
            self._inside.add(waiter)
        return True

    def leave(self, waiter: Waiter) -> None:
        self._inside.discard(waiter)
        self._queue.pop(waiter, None)
        if self._calling:  # one who was just let in has left again: the loop below goes on
            return
        self._calling = True
        try:
            while self._queue and len(self._inside) < self._room:
                following, _ = self._queue.popitem(last=False)
                self._inside.add(following)
                following.advance()
        finally:
            self._calling = False
