"""A watchdog that had to wait for the GIL answers several probes at once, and only the first shows motion."""

import os
import threading
from types import SimpleNamespace

import pytest
from waiting import LIMIT

from hangless.monitor._protocol import Probe, Probed
from hangless.monitor.idle._look import Look


def look_at_one_rank():
    """Returns the look, and an event that is set once it is done."""
    rank = SimpleNamespace(
        peer=SimpleNamespace(rank=0, pid=os.getpid()),
        active=True,
        has_watchdog=True,
        header=None,
        ledger=True,
    )
    done = threading.Event()
    return Look([rank], Probe(False, 10.0, False), {}, lambda rank, message: True, done.set), done


@pytest.mark.parametrize("answers", [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize("is_second_late", [False, True])
def test_any_answer_that_shows_motion_counts(answers, is_second_late):
    look, done = look_at_one_rank()
    look.on_answer(0, Probed(answers[0], None))
    if is_second_late:
        assert done.wait(LIMIT)
    look.on_answer(0, Probed(answers[1], None))
    assert done.wait(LIMIT)
    assert look.has_moved is any(answers)
