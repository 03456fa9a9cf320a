"""A watch, over an actor whose pulses are scripted."""

import asyncio
from types import SimpleNamespace

import pytest
from ray import exceptions

from tercet.cluster import watch
from tercet.cluster.actors import Pulse
from tercet_common.errors import StartError


def addresses_after(*pulses):
    async def pulse():
        seen.append(watched.address)
        if isinstance(answer := next(script, EOFError()), Exception):
            raise answer
        return Pulse(1, True, answer, None, None, False)

    script, seen = iter(pulses), []
    watched = watch.Watch("worker d0", "worker", SimpleNamespace(pulse=SimpleNamespace(remote=pulse)), False, 30)
    with pytest.raises(EOFError):
        asyncio.run(watched.run())
    return seen[1:]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(watch, "_PULSE_SECONDS", 0)
    monkeypatch.setattr(watch, "_STARTING_PULSE_SECONDS", 0)


@pytest.mark.parametrize("death", [exceptions.ActorDiedError(), exceptions.OutOfMemoryError("killed")])
def test_however_ray_reports_a_death_the_worker_is_waited_for(death):
    assert addresses_after("a:1", death, "a:2") == ["a:1", None, "a:2"]


def test_a_worker_that_cannot_be_placed_fails_the_start_and_one_that_is_not_yet_reachable_does_not():
    assert addresses_after(exceptions.ActorUnavailableError("soon", None), "a:1") == [None, "a:1"]
    with pytest.raises(StartError, match="no such node"):
        addresses_after(exceptions.ActorUnschedulableError("no such node"))
