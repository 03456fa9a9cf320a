"""The `cluster` and `engine` fixtures. tests/support/served.py shows how to ask for them."""

import contextlib
import gc
import os
import zlib

import pytest

from tests.support.served import start_cluster

_forks = []
os.register_at_fork(before=lambda: _forks.append(True))


@pytest.fixture(autouse=True)
def _never_fork():
    """gRPC's threads live in this process, and its fork handlers now and then kill the child before it can exec."""
    yield
    forked = bool(_forks)
    _forks.clear()
    assert not forked, "Start programs without preexec_fn, and multiprocessing with spawn."


def _wanted(item):
    """The shared server that a test runs on, or an empty string."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return "".join(f"{kind} {params[kind]!r}" for kind in ("cluster", "engine") if kind in params)


def _place(item):
    """A test's turn and its group, which runs in a row and in one process.

    A crowd leaves a fraction of a core to what runs beside it, too little for Ray to start in time. So crowds take
    turns, beside tests that have no deadline. Engines are quickest, and come last to even out the processes' ends.
    """
    if server := _wanted(item):
        return 3, server
    if item.get_closest_marker("crowd"):
        return 0, "crowd"
    return (1, "unhurried") if item.get_closest_marker("unhurried") else (2, str(item.path))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(f"{zlib.crc32(_place(item)[1].encode()):x}"))
    yield
    items.sort(key=_place)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Or every full collection of garbage would walk through torch and transformers."""
    session.config.add_cleanup(gc.unfreeze)  # Triton's bindings would report leaks at the exit
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


class _Shared:
    """Keeps a server until a test wants another."""

    def __init__(self):
        self.stack, self.name, self.served = contextlib.ExitStack(), None, None

    def lend(self, request, start):
        if self.name != _wanted(request.node):
            self.close()
            self.served, self.name = self.stack.enter_context(start(request.param)), _wanted(request.node)
        yield self.served
        try:
            self.served.assert_clean()
        except Exception:
            self.close()
            raise

    def close(self):
        self.name = self.served = None
        self.stack.close()
        gc.collect()  # a worker in this process holds its model in a cycle


@pytest.fixture(scope="session")
def _shared():
    with contextlib.closing(_Shared()) as shared:
        yield shared


@pytest.fixture
def cluster(request, _shared):
    yield from _shared.lend(request, start_cluster)


@pytest.fixture
def engine(request, _shared):
    from tests.support.engine import start_engine  # imports torch

    yield from _shared.lend(request, start_engine)
