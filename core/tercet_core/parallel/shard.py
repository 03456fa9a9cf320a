"""A rank's share of a model. A block asks for a size to be cut, and then takes its weights as if they were whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.kernels.attention import Heads

_ALIGNED = 16


@dataclass(frozen=True)
class Cut:
    """An axis of which a rank has some pieces. Sums and multiples lie end to end, as in a merged weight."""

    whole: int
    pieces: tuple[range, ...]

    def __int__(self) -> int:
        return sum(map(len, self.pieces))

    def __add__(self, other: "Size") -> "Cut":
        other = other if isinstance(other, Cut) else Cut(other, (range(other),))
        moved = (range(self.whole + piece.start, self.whole + piece.stop) for piece in other.pieces)
        return Cut(self.whole + other.whole, (*self.pieces, *moved))

    def __radd__(self, other: int) -> "Cut":
        return Cut(other, (range(other),)) + self

    def __rmul__(self, count: int) -> "Cut":
        return sum([self] * (count - 1), self)


Size = int | Cut


def whole_shape(shape: Sequence[Size]) -> tuple[int, ...]:
    return tuple(size.whole if isinstance(size, Cut) else size for size in shape)


def share_of(tensor: Tensor, *shape: Size) -> Tensor:
    """The rank's pieces along each leading axis. A single piece is a view."""
    for axis, size in enumerate(shape):
        if isinstance(size, Cut):
            pieces = [tensor.narrow(axis, piece.start, len(piece)) for piece in size.pieces]
            tensor = torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]
    return tensor


@dataclass(frozen=True)
class Shard:
    """With one rank, every size stays the plain number that it was."""

    number: int = 0
    size: int = 1
    sum: Callable[[Tensor], Tensor] = lambda x: x
    """Over all ranks, in place."""

    def cut(self, count: int, each: int, what: str) -> Size:
        """An axis of `count` things, `each` long."""
        if count % self.size:
            raise self._refusal(count, what, f"divides {count}")
        return self._piece(count * each, self.number * count // self.size * each, count // self.size * each)

    def units(self, count: int) -> Size:
        """An MLP's inner axis, of any length: its shares need not be equal."""
        step = _ALIGNED if count % _ALIGNED == 0 and count >= _ALIGNED * self.size else 1
        start, end = (count // step * number // self.size * step for number in (self.number, self.number + 1))
        return self._piece(count, start, end - start)

    def kv_heads(self, count: int) -> range:
        """With more ranks than KV heads, neighbours each hold the same one."""
        if count % self.size and self.size % count:
            raise self._refusal(count, "KV heads", f"divides {count} or is a multiple of it")
        first = self.number * count // self.size
        return range(first, first + max(count // self.size, 1))

    def attention(self, heads: Heads) -> tuple[Heads, Size, Size]:
        """The rank's heads, the axis of queries, and the axis of keys or values."""
        queries, kv = self.cut(heads.queries, heads.size, "attention heads"), self.kv_heads(heads.kv)
        keys = self._piece(heads.kv * heads.size, kv.start * heads.size, len(kv) * heads.size)
        return Heads(heads.queries // self.size, len(kv), heads.size), queries, keys

    def logits(self, width: int) -> Size:
        """Any width can be cut, since the last shares may overlap."""
        length = min(-(-width // (self.size * _ALIGNED)) * _ALIGNED, width)
        return self._piece(width, min(self.number * length, width - length), length)

    def _piece(self, whole: int, start: int, length: int) -> Size:
        return whole if self.size == 1 else Cut(whole, (range(start, start + length),))

    def _refusal(self, count: int, what: str, rule: str) -> StartError:
        problem = f"The model's {count} {what} cannot be split among {self.size} ranks."
        return StartError(f"{problem} Use a tensor-parallel size that {rule}.", "tensor_parallel")


def join_logits(shares: Sequence[Tensor], width: int) -> Tensor:
    """From every rank's columns, as `Shard.logits` cuts them."""
    length = shares[0].shape[1]
    return torch.cat([share[:, max((i + 1) * length - width, 0) :] for i, share in enumerate(shares)], 1)
