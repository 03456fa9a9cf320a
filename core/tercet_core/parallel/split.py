"""A worker's runner and transfers, across its ranks.

Rank 0 runs the roles as an unsplit worker does, and tells the others each step, product of logits and read. They keep
no account of pages: a page has the same number on every rank, and holds that rank's KV heads.
"""

import itertools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.parallel.collectives import Collectives
from tercet_core.parallel.ranks import Ranks
from tercet_core.parallel.shard import join_logits
from tercet_core.pools import map_ahead
from tercet_core.runner import Packed, Runner
from tercet_core.transfer import PoolName, TransferError, Transfers
from tercet_proto import workers_pb2 as pb


class SplitRunner(Runner):
    def __init__(self, ranks: Ranks, together: Collectives, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._ranks, self._together = ranks, together
        self._leading = False
        if self.final_rows.shape[1] < self.model.hidden:
            problem = f"With {ranks.size} ranks, a page is too small for a row of the model's hidden size."
            raise StartError(f"{problem} Use a smaller tensor-parallel size.", "tensor_parallel")

    def warm_up(self) -> None:
        """Each rank does this unasked."""
        super().warm_up()
        self._leading = self._ranks.number == 0

    def run(self, packed: Packed) -> Tensor:
        if self._leading:
            self._ranks.tell("run", packed)
        self._together.spread(self.chosen)
        hidden = super().run(packed)
        self._together.fence()  # so rank 0's device having done with a page means that all have
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Only rank 0 gets them all."""
        if self._leading:
            self._ranks.tell("logits", len(hidden), hidden.dtype)
        own = super().logits(self._together.spread(hidden.contiguous()))
        shares = self._together.gather(own)
        return join_logits(shares, self.model.width) if shares else own

    def _embeddings_at(self, slots: Tensor) -> Tensor:
        """Only rank 0 keeps embeddings. The others' pool is there for its shape."""
        return self._together.spread(super()._embeddings_at(slots * (self._ranks.number == 0)))


class SplitTransfers(Transfers):
    """Rank 0's. Each rank reads its own heads, and a read is over only when all of them have stopped writing."""

    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks
        self._numbers = itertools.count()
        self._shares: dict[tuple[int, int], Future[int]] = {}  # by read and rank
        ranks.handlers["read"] = self._reported
        self._whole = pb.Peer()
        self._whole.CopyFrom(super().identity())
        self._whole.ranks.extend(map(pb.Rank.FromString, ranks.gather(b"")[1:]))

    def identity(self) -> pb.Peer:
        return self._whole

    def meet(self, peer: pb.Peer) -> None:
        self._ranks.tell("meet", peer.SerializeToString())
        super().meet(peer)

    def forget(self, peer: str) -> None:
        self._ranks.tell("forget", peer)
        super().forget(peer)

    def read(self, peer: str, pool: PoolName, offer: pb.Offer, pages: Sequence[int]) -> Future[int]:
        shares = [super().read(peer, pool, offer, pages)]
        if pool == "kv":
            number = next(self._numbers)
            shares += [self._shares.setdefault((number, rank), Future()) for rank in range(1, self._ranks.size)]
            self._ranks.tell("read", number, peer, offer.SerializeToString(), pages)
        return _total(shares)

    def close(self) -> None:
        self._ranks.close()
        super().close()

    def _reported(self, number: int, rank: int, outcome: int | TransferError) -> None:
        share = self._shares.pop((number, rank))
        if isinstance(outcome, TransferError):
            share.set_exception(outcome)
        else:
            share.set_result(outcome)


def _total(shares: list[Future[int]]) -> Future[int]:
    total: Future[int] = Future()
    ended = itertools.count(1)

    def count(_: Future[int]) -> None:
        if next(ended) == len(shares):
            try:
                total.set_result(sum(share.result() for share in shares))
            except TransferError as error:
                total.set_exception(error)

    for share in shares:
        share.add_done_callback(count)
    return total


class Follower:
    """Any rank but 0."""

    def __init__(self, ranks: Ranks, runner: Runner, transfers: Transfers) -> None:
        self._ranks, self._runner, self._transfers = ranks, runner, transfers
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        handlers: dict[str, Callable[..., object]] = {
            "run": lambda packed: self._work.put(partial(runner.run, packed)),
            "logits": lambda *rows: self._work.put(partial(self._logits, *rows)),
            "meet": lambda peer: transfers.meet(pb.Peer.FromString(peer)),
            "forget": transfers.forget,
            "read": self._read,
            "stop": self._stop,
        }
        ranks.handlers.update(handlers)
        ranks.gather(transfers.identity().ranks[0].SerializeToString())

    def drain(self) -> None:
        self._ranks.tell("drain")

    @torch.inference_mode()
    def run(self) -> None:
        """Until rank 0 stops."""
        if self._runner.device.type == "cuda":
            torch.cuda.set_device(self._runner.device)
        mapping = map_ahead(self._runner.kv)
        while self._work.empty() and next(mapping, False):
            pass
        while work := self._work.get():
            work()
        self._transfers.close()

    def _logits(self, rows: int, dtype: torch.dtype) -> None:
        self._runner.logits(torch.empty(rows, self._runner.model.hidden, dtype=dtype, device=self._runner.device))

    def _read(self, number: int, peer: str, offer: bytes, pages: Sequence[int]) -> None:
        def report(read: Future[int]) -> None:
            self._ranks.tell("read", number, self._ranks.number, read.exception() or read.result())

        self._transfers.read(peer, "kv", pb.Offer.FromString(offer), pages).add_done_callback(report)

    def _stop(self) -> None:
        self._ranks.close()
        self._work.put(None)
