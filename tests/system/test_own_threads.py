"""A thread of ours that is not known as one would stop deadlocks from being proved."""

import gc
import threading
import weakref
from pathlib import Path

import pytest

from hangless.rank.process._motion import MotionSensor
from hangless.rank.process._stacks import take_stacks
from hangless.system._paths import PACKAGE_ROOT
from hangless.system._threads import start_thread


def test_stacks_show_only_those_of_our_threads_that_may_run_the_users_code():
    over = threading.Event()
    threads = [start_thread("helper", over.wait), start_thread("callback", over.wait, may_run_user_code=True)]
    try:
        names = {thread.name for thread in take_stacks((), lambda thread: False).threads}
    finally:
        over.set()
        for thread in threads:
            thread.join()
    assert "hangless-callback" in names
    assert "hangless-helper" not in names


def test_code_that_runs_in_a_rank_starts_threads_in_one_place():
    root = Path(PACKAGE_ROOT)
    starters = {
        path.relative_to(root) for path in root.rglob("*.py") if "threading.Thread(" in path.read_text()
    }
    # The monitor is a process of its own, and the commands play the part of a user's program.
    assert {path.parts[0] for path in starters} <= {"monitor", "cli"}


@pytest.mark.parametrize(
    "look",
    [
        lambda: take_stacks((), lambda thread: False),
        lambda: MotionSensor().probe(is_first=True, sample_for=1),
    ],
    ids=["stacks", "motion"],
)
def test_a_look_at_the_threads_keeps_none_of_their_variables_alive(look):
    class Activations:
        pass

    def step():
        activations = Activations()
        start_thread("watchdog", look).join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
