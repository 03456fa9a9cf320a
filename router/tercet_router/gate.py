"""A stage that only so many requests may be in at once. The others wait their turn, the most urgent first."""

from typing import Protocol


class Waiter(Protocol):
    priority: int
    arrival: float

    def advance(self) -> None: ...


class Gate:
    def __init__(self, room: int, spare: int = 0) -> None:
        """`spare` more places are for those who are more urgent than someone inside, who may be there for long."""
        self._room = room
        self._spare = spare
        self._inside: set[Waiter] = set()
        self._queue: dict[Waiter, tuple[int, float]] = {}
        self._calling = False

    def enter(self, waiter: Waiter) -> bool:
        """If not now, its `advance` is called once it is inside."""
        if waiter not in self._inside:
            rank = (waiter.priority, waiter.arrival)
            if not self._has_place(waiter) or any(other < rank for other in self._queue.values()):
                self._queue[waiter] = rank
                return False
            self._queue.pop(waiter, None)
            self._inside.add(waiter)
        return True

    def leave(self, waiter: Waiter) -> None:
        self._queue.pop(waiter, None)
        if waiter not in self._inside:
            return
        self._inside.remove(waiter)
        if self._calling:  # one who was just let in has left again: the loop below goes on
            return
        self._calling = True
        try:
            while self._queue and self._has_place(following := min(self._queue, key=self._queue.__getitem__)):
                del self._queue[following]
                self._inside.add(following)
                following.advance()
        finally:
            self._calling = False

    def _has_place(self, waiter: Waiter) -> bool:
        taken = len(self._inside)
        if taken < self._room:
            return True
        return taken < self._room + self._spare and any(waiter.priority < other.priority for other in self._inside)
