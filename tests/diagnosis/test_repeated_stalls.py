"""A server stalls at the same place at every pause, and must not fill its log with that."""

from unittest import mock

import pytest
from next_steps import assert_ends_with_next_step
from snapshot_builder import MAIN, NOW, SAVE, Scene

from hangless.monitor.verdicts._warnings import Warnings
from hangless.record._snapshot import Death, Departure, Frame, Thread

ELSEWHERE = Thread("MainThread", (Frame("/home/me/upload.py", 5, "upload"),))


class Server:
    """Rank 1 waits for rank 0, which waits for requests."""

    def __init__(self):
        self._logged = []
        self._warnings = Warnings(lambda rank, text: self._logged.append(text), lambda ranks: True)

    def pause(self, seconds, main=MAIN, moving=False, **call):
        """Returns what is logged during a pause of this length, and at its end."""
        self._logged.clear()
        for waited in (30.0, seconds):
            scene = Scene(2, warn_after=30.0).call(1, waited=waited, timeout=1800.0, **call)
            scene.threads(0, main=main, moving=moving)
            self._warnings.warn(scene.job(NOW + waited), scene.findings(), ())
        with mock.patch("hangless.monitor.verdicts._warnings.time") as time:
            time.monotonic.return_value = NOW + seconds
            self._warnings.warn(Scene(2).job(), [], ())
        for text in self._logged:
            assert_ends_with_next_step(text)
        return list(self._logged)


def test_only_the_first_of_similar_pauses_is_logged():
    server = Server()
    warning, recovery = server.pause(40.0)
    assert "Waiting:" in warning and "only if it lasts 80 s" in recovery
    assert [server.pause(seconds) for seconds in (40.0, 31.0, 79.0)] == [[]] * 3


def test_a_much_longer_pause_gets_one_line_and_another_at_its_end():
    server = Server()
    server.pause(40.0)
    warning, recovery = server.pause(90.0)
    assert "\n" not in warning + recovery
    assert "rank 0 has not yet come" in warning and "now for 90 s" in warning
    assert server.pause(170.0) == []


def test_a_stall_at_another_place_is_described_in_full():
    server = Server()
    server.pause(40.0)
    assert "upload.py:5" in server.pause(40.0, main=ELSEWHERE)[0]
    assert "checkpoint.py:17" in server.pause(40.0, site=SAVE)[0]


def test_a_rank_that_polls_for_requests_may_be_caught_at_any_line():
    server = Server()
    server.pause(40.0, moving=True)
    assert server.pause(40.0, main=ELSEWHERE, moving=True) == []


ENDS = {
    "the awaited rank died": (Scene(2).set(0, death=Death(NOW, "SIGTERM")), False),
    "it left without coming": (Scene(2).done(1).set(0, left=Departure(NOW, "exited")), False),
    "the call failed": (Scene(2).done(1).call(1, error="Connection closed by peer"), False),
    "it came and left": (Scene(2).done([0, 1]).set(0, left=Departure(NOW, "exited")), True),
    "it came and ended unseen": (Scene(2).done([0, 1]).set(0, death=Death(NOW, status=0)), True),
}


@pytest.mark.parametrize(("end", "has_recovered"), ENDS.values(), ids=ENDS)
def test_a_stall_that_ends_in_a_failure_is_no_recovery(end, has_recovered):
    """Under watch, a call that fails looks finished for a moment, and then gets a new record."""
    logged = []
    warnings = Warnings(lambda rank, text: logged.append(text), lambda ranks: True)
    stalled = Scene(2, warn_after=30.0).call(1, waited=40.0, timeout=1800.0)
    warnings.warn(stalled.job(), stalled.findings(), ())
    warnings.warn(end.job(), [], ())
    assert [text.partition(":")[0] for text in logged] == ["slow wait", *["recovered"] * has_recovered]
    assert not warnings.has_open_stalls
