"""Ranks meet in any order, and none outlives another. They are real processes here, without torch."""

import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet_common.errors import StartError
from tercet_common.rank import Rank
from tercet_core.parallel.ranks import Ranks

RANK = """
import sys, threading
from tercet_common.rank import Rank
from tercet_core.parallel.ranks import Ranks

print("calling", flush=True)
ranks = Ranks(Rank(sys.argv[1], int(sys.argv[2]), 3))
gathered = ranks.gather(ranks.number * 10)
ranks.patience = 2
print(gathered, flush=True)
threading.Event().wait()
"""


@pytest.fixture
def start():
    meeting, processes = secrets.token_hex(8), []

    def start(number):
        command = [sys.executable, "-c", RANK, meeting, str(number)]
        processes.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        assert process.stdout.readline() == "calling\n"
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def assert_met(processes):
    assert [process.stdout.readline() for process in processes] == ["[0, 10, 20]\n"] * 3


@pytest.mark.parametrize(
    "harms",
    [{0: signal.SIGKILL}, {2: signal.SIGKILL}, {1: signal.SIGSTOP}, {1: signal.SIGSTOP, 0: signal.SIGKILL}],
    ids=["first killed", "last killed", "one frozen", "first killed while one is frozen"],
)
def test_all_ranks_end_with_any_one_and_meet_again(start, harms):
    processes = [start(number) for number in (2, 0, 1)]
    assert_met(processes)
    for number, harm in harms.items():
        processes[(2, 0, 1).index(number)].send_signal(harm)
    assert all(process.wait(30) for process in processes)
    assert_met([start(number) for number in (0, 1, 2)])


def test_a_rank_that_dies_while_it_waits_can_come_again(start):
    first, lost = start(0), start(1)
    time.sleep(0.2)  # it has most likely called by now, and the test holds either way
    lost.kill()
    lost.wait()
    assert_met([first, start(2), start(1)])


@pytest.mark.parametrize("failing", [0, 2])
def test_every_rank_raises_the_error_of_one_that_cannot_start(failing):
    meeting = secrets.token_hex(8)

    def live(number):
        ranks = Ranks(Rank(meeting, number, 3))
        try:
            if number == failing:
                raise StartError("No room.")
            ranks.gather(None)
        except StartError as error:
            ranks.give_up(error)
            return str(error)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(live, range(3))) == ["No room."] * 3
