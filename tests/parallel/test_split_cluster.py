"""Split workers on a real Ray cluster, a process a rank: every pair of sizes, and what happens when a rank is lost."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.harm import outcome, retries, until
from tests.support.pictures import picture
from tests.support.requests import request
from tests.support.served import Setup, on_cluster

MIXED = Setup("qwen3_vl", workers="ep:2,pd,d:2", prefill_chunk=71, freeze_timeout=4)
ENDLESS = {"ignore_eos": True}
MORE_FAULTS = [
    ("ep", 0, signal.SIGKILL),
    ("ep", 1, signal.SIGSTOP),
    ("d", 1, signal.SIGTERM),
    ("d", 1, signal.SIGSTOP),
    ("d", 0, signal.SIGSTOP),
]
_SEEDS = itertools.count()


def ranks_of(worker):
    """The processes that share a file with rank 0, that one first."""

    def shared_files(pid):
        with contextlib.suppress(OSError):
            return {fd.stat().st_ino for fd in Path(f"/proc/{pid}/fd").iterdir() if "tercet-ranks" in os.readlink(fd)}
        return set()

    files = until(lambda: shared_files(worker["pid"]))
    others = [p for p in psutil.Process().children(recursive=True) if p.pid != worker["pid"]]
    return [psutil.Process(worker["pid"]), *(process for process in others if shared_files(process.pid) & files)]


def answered_rightly(cluster, count):
    """Of several at once, so that the router spreads them, and too long for `pd` to keep them to itself."""
    images = [picture(next(_SEEDS), 96, 64) for _ in range(count)]
    return cluster.assert_equals_transformers(
        [request(i, "What? " * 60, width=3, max_tokens=8, timings=True) for i in images]
    )


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@on_cluster(MIXED)
def test_every_pair_of_sizes_equals_transformers_with_beams_and_images(cluster):
    sizes, pairs = {worker["id"]: worker["ranks"] for worker in cluster.workers()}, set()
    for wave in range(20):
        for response in answered_rightly(cluster, 3 + wave % 6):
            workers = {timing.stage: timing.worker for timing in response.timings}
            pairs.add((sizes[workers["prefill"]], sizes[workers["decode"]]))
        if len(pairs) == 3:
            break
    assert pairs == {(1, 2), (2, 1), (2, 2)}


@on_cluster(MIXED)
@pytest.mark.parametrize(
    ("roles", "rank", "harm"),
    [("d", 1, signal.SIGKILL), *(pytest.param(*fault, marks=pytest.mark.chaos) for fault in MORE_FAULTS)],
)
def test_a_worker_that_loses_a_rank_is_replaced_whole_and_no_answer_changes(cluster, roles, rank, harm):
    def split_worker():
        return next((w for w in cluster.workers() if (w["roles"], w["ranks"]) == (roles, 2)), {"id": None})

    def asked(salt):
        common = {"max_tokens": 60, "stops": ENDLESS, "cache_salt": f"{salt} {roles} {rank} {harm}"}
        kinds = [{"width": 3}, {"sampling": {"temperature": 0.9, "seed": 1}}, {}]
        return [request(picture(seed), "Go on. " * 30, **common, **kinds[seed % 3]) for seed in range(6)]

    expected = [outcome([response]) for response in cluster.generate_together(asked("calm"))]
    cluster.assert_clean()
    victim, before = split_worker(), retries(cluster, "worker_lost")
    processes = ranks_of(victim)
    assert len(processes) == 2
    calls = [cluster.stub.GenerateStream(one, timeout=240) for one in asked("harmed")]
    until(lambda: split_worker()["requests"])
    processes[rank].send_signal(harm)
    assert [outcome(call) for call in calls] == expected
    assert (retries(cluster, "worker_lost") > before) == (harm != signal.SIGTERM)
    until(lambda: all(map(has_ended, processes)) and split_worker()["id"] not in (None, victim["id"]))
    fresh = split_worker()["id"]
    until(lambda: any(t.worker == fresh for response in answered_rightly(cluster, 3) for t in response.timings))
