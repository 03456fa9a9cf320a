"""Helper processes: results, faults, time limits and clean ends."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from tercet_common.errors import InternalError, InvalidRequestError, StartError
from tercet_common.sandbox import Sandbox
from tests.support.helpers import endless, evaluator


@pytest.fixture
def sandbox():
    with contextlib.closing(Sandbox(evaluator, (), 2)) as sandbox:
        yield sandbox


def run(sandbox, expression, value=None, timeout=60):
    return sandbox.submit(expression, value, timeout=timeout).result()


def wait_until_gone(pids):
    def alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_large_bytes_and_arrays_cross_unchanged(sandbox):
    array = np.random.default_rng(0).random((1000, 1000))
    data, doubled = run(sandbox, "value[0], value[1] * 2", (array.tobytes(), array))
    assert data == array.tobytes()
    assert np.array_equal(doubled, array * 2)
    assert doubled.flags.writeable


def test_a_helper_sees_no_gpu_and_has_one_thread(sandbox):
    assert run(sandbox, "os.environ['CUDA_VISIBLE_DEVICES'], len(os.listdir('/proc/self/task'))") == ("", 1)


def test_an_error_reaches_its_own_call_alone(sandbox):
    with pytest.raises(InvalidRequestError, match="no good") as refused:
        run(sandbox, "throw(value)", InvalidRequestError("no good", "regex"))
    assert refused.value.field == "regex"
    with pytest.raises(InternalError, match="ZeroDivisionError"):
        run(sandbox, "1 / 0")
    assert run(sandbox, "1 + 1") == 2


@pytest.mark.parametrize(("expression", "error"), [("time.sleep(100)", TimeoutError), ("os._exit(1)", InternalError)])
def test_a_helper_that_hangs_or_crashes_is_replaced_from_the_same_template(sandbox, expression, error):
    pid, template = run(sandbox, "os.getpid(), os.getppid()")
    with pytest.raises(error):
        run(sandbox, expression, timeout=0.5 if error is TimeoutError else 60)
    wait_until_gone([pid])
    assert run(sandbox, "os.getppid()") == template


def test_a_template_that_was_killed_is_started_again(sandbox):
    pid, template = run(sandbox, "os.getpid(), os.getppid()")
    psutil.Process(template).kill()
    wait_until_gone([pid, template])
    assert run(sandbox, "os.getppid()") != template


def test_sandboxes_share_a_root_which_outlives_one_and_is_started_again_if_killed(sandbox):
    pid, template = run(sandbox, "os.getpid(), os.getppid()")
    root = psutil.Process(template).parent()
    with contextlib.closing(Sandbox(evaluator, (), 1)) as other:
        others_template = psutil.Process(run(other, "os.getppid()"))
        assert others_template.pid != template and others_template.parent() == root
    others_template.wait(20)  # not even a zombie stays
    assert run(sandbox, "os.getpid()") == pid
    root.kill()
    wait_until_gone([pid, template])
    assert psutil.Process(run(sandbox, "os.getppid()")).parent().ppid() == os.getpid()


def test_closing_ends_a_factory_that_is_still_at_work(tmp_path):
    sandbox = Sandbox(endless, (tmp_path,), 1)
    while not (began := list(tmp_path.iterdir())):
        time.sleep(0.01)
    sandbox.close()
    wait_until_gone([int(began[0].name)])
    with pytest.raises(InternalError, match="could not start"):
        sandbox.wait_ready()


def test_a_slow_call_holds_up_no_other(sandbox):
    slow = sandbox.submit("time.sleep(100)", None, timeout=100)
    assert run(sandbox, "3") == 3
    assert not slow.done()


def test_a_cancelled_call_is_never_run(sandbox, tmp_path):
    for _ in range(2):
        sandbox.submit("time.sleep(0.5)", None, timeout=60)
    assert sandbox.submit("value.touch()", tmp_path / "ran", timeout=60).cancel()
    assert run(sandbox, "3") == 3
    assert not (tmp_path / "ran").exists()


def test_cancelling_a_call_that_is_under_way_ends_its_helper(sandbox, tmp_path):
    pid, began = run(sandbox, "os.getpid()"), tmp_path / "began"
    slow = sandbox.submit("value.touch(), time.sleep(100)", began, timeout=100)
    while not began.exists():
        time.sleep(0.01)
    assert slow.cancel()
    wait_until_gone([pid])
    assert run(sandbox, "3") == 3


def test_long_calls_leave_helpers_for_the_others(sandbox):
    calls = [sandbox.submit("time.sleep(100)", None, timeout=100, long=True) for _ in range(4)]
    assert run(sandbox, "3") == 3
    assert not any(call.done() for call in calls)


def test_a_factory_that_fails_fails_the_start():
    sandbox = Sandbox(evaluator, (StartError("no tokenizer"),), 1)
    with contextlib.closing(sandbox), pytest.raises(StartError, match="no tokenizer"):
        sandbox.wait_ready()


def test_closing_ends_the_processes_and_their_calls(sandbox):
    pids = run(sandbox, "os.getpid(), os.getppid()")
    slow = sandbox.submit("time.sleep(100)", None, timeout=100)
    sandbox.close()
    wait_until_gone(pids)
    assert slow.cancelled() or isinstance(slow.exception(), InternalError)


def test_busy_helpers_die_with_an_owner_that_is_killed():
    program = (
        "from tercet_common.sandbox import Sandbox; from tests.support.helpers import evaluator;"
        "Sandbox(evaluator, (), 1).submit('print(os.getpid(), os.getppid(), flush=True), time.sleep(100)', 0,"
        "timeout=100).result()"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=environment) as owner:
        helper, template = map(int, owner.stdout.readline().split())
        owner.kill()
    wait_until_gone([helper, template])
