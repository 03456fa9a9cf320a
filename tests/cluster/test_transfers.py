"""Reads over TCP from a process that stands still. Whoever asked for a read reuses its pages once it has ended."""

import contextlib
import multiprocessing
import signal
import subprocess
import sys

import psutil
import pytest

from tercet.cluster import transports, trial
from tercet.cluster.addresses import ANY_PORT
from tercet_core import transfer
from tercet_core.transfer import TransferError
from tercet_proto import workers_pb2 as pb
from tests.support.harm import until
from tests.support.programs import program, unavailable

OFFER = pb.Offer(pages=range(32), lease=pb.Lease(slot=0, stamp=1))


@pytest.fixture(autouse=True)
def _over_tcp(monkeypatch):
    for variable, value in (transports.environment("127.0.0.1", ANY_PORT) | {"UCX_TLS": "^sm,cuda_ipc"}).items():
        monkeypatch.setenv(variable, value)


@contextlib.contextmanager
def owning():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=trial._offer, args=[theirs])
    process.start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), pb.Peer.FromString(ours.recv())
    finally:
        process.kill()
        process.join()


@pytest.fixture
def owner():
    with owning() as started:
        yield started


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


@pytest.mark.chaos
def test_a_read_from_a_host_that_has_vanished_ends_by_itself():
    apart = ["unshare", "--net"]
    if subprocess.run([*apart, "true"]).returncode:
        unavailable("Namespaces cannot be made here (it takes root).")
    command = [*apart, sys.executable, "-c", "from tests.cluster.test_transfers import vanish; vanish()"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def vanish():
    """The owner's kernel has taken the request, so the reader has nothing to send again: only probes can tell."""
    subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
    with owning() as (process, peer), contextlib.closing(trial._open("reader", 0)[1]) as transfers:
        transfers.meet(peer)
        assert transfers.read("owner", "kv", OFFER, range(32)).result(60)
        process.suspend()
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        stalled = transfers.read("owner", "kv", OFFER, range(32))
        with pytest.raises(TimeoutError):
            stalled.result(1)
        subprocess.run([program("ip"), "link", "set", "lo", "down"], check=True)
        with pytest.raises(TransferError, match="DISCONNECT"):
            stalled.result(90)
