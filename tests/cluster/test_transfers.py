"""Reads over TCP from a process that stands still. Whoever asked for a read reuses its pages once it has ended."""

import multiprocessing
import signal

import psutil
import pytest

from tercet.cluster import transports, trial
from tercet.cluster.addresses import ANY_PORT
from tercet_core import transfer
from tercet_core.transfer import TransferError
from tercet_proto import workers_pb2 as pb
from tests.support.harm import until

OFFER = pb.Offer(pages=range(32), lease=pb.Lease(slot=0, stamp=1))


@pytest.fixture
def owner(monkeypatch):
    for variable, value in (transports.environment("127.0.0.1", ANY_PORT) | {"UCX_TLS": "^sm,cuda_ipc"}).items():
        monkeypatch.setenv(variable, value)
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=trial._offer, args=[theirs])
    process.start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), pb.Peer.FromString(ours.recv())
    finally:
        process.kill()
        process.join()


def test_a_read_from_a_stalled_owner_ends_only_when_nothing_more_can_arrive(owner, monkeypatch):
    process, peer = owner
    pool, transfers = trial._open("reader", 0)

    def read(source="owner"):
        return transfers.read(source, "kv", OFFER, range(32))

    for trouble, cause in (("late", "took over"), ("forgotten", "is gone"), ("killed", "DISCONNECT")):
        transfers._timeout = 60
        monkeypatch.setattr(transfer, "_MOST_READS", 2)
        transfers.meet(peer)
        assert read().result(60) == pool.nbytes
        pool[:] = 0
        process.suspend()
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        stalled = read()
        assert read("nobody").exception(60)  # so the first has been posted
        if trouble == "late":
            transfers._timeout = 0
        else:
            transfers.forget("owner")
            monkeypatch.setattr(transfer, "_MOST_READS", 1)  # a lost peer's reads hold up no other's
        assert read("nobody").exception(60) and not stalled.done()
        process.send_signal(signal.SIGKILL if trouble == "killed" else signal.SIGCONT)
        with pytest.raises(TransferError, match=cause):
            stalled.result(60)
        assert bool(pool.all()) == (trouble != "killed")
    transfers.close()
    assert not transfers._peers
