"""Where the bytes of a page lie in two workers, which may each be split by KV head in another way. No tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tercet_proto import workers_pb2 as pb


class Side(NamedTuple):
    pool: pb.Region
    page_bytes: int
    offset: int = 0  # within a page


class Leg(NamedTuple):
    """What a read takes of each page from one of the owner's ranks."""

    rank: int
    ours: Side
    theirs: Side
    length: int

    def pieces(self, into: Sequence[int], source: Sequence[int]) -> list[np.ndarray]:
        """Ours and theirs, as rows of address, length and GPU. Whole pages that are neighbours on both sides merge."""
        local, remote = np.array(into, np.int64), np.array(source, np.int64)
        whole = self.ours.page_bytes == self.theirs.page_bytes == self.length
        starts = np.flatnonzero(np.r_[True, (np.diff(local) != 1) | (np.diff(remote) != 1) | (not whole)])
        lengths = np.diff(starts, append=len(local)) * self.length
        return [
            np.stack([pool.address + pages[starts] * size + offset, lengths, np.full_like(lengths, pool.gpu)], axis=1)
            for (pool, size, offset), pages in ((self.ours, local), (self.theirs, remote))
        ]


def whole_pages(ours: pb.Region, theirs: pb.Region, page_bytes: int) -> Leg:
    """Of a pool that only rank 0 has."""
    return Leg(0, Side(ours, page_bytes), Side(theirs, page_bytes), page_bytes)


def kv_legs(own: pb.Rank, number: int, owners: Sequence[pb.Rank], head_bytes: int) -> list[Leg]:
    """What rank `number` reads. Where several owners hold a head, readers take turns, and rank 0 reads from rank 0:
    only that one has a prompt's final hidden row."""
    legs = []
    for first in sorted({owner.first_head for owner in owners}):
        holders = [rank for rank, owner in enumerate(owners) if owner.first_head == first]
        owner = owners[rank := holders[number % len(holders)]]
        start, end = max(first, own.first_head), min(first + owner.heads, own.first_head + own.heads)
        if start < end:
            ours, theirs = (Side(r.kv, r.heads * head_bytes, (start - r.first_head) * head_bytes) for r in (own, owner))
            legs.append(Leg(rank, ours, theirs, (end - start) * head_bytes))
    return legs
