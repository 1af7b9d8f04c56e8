"""What the hosts' reports of idleness lead to."""

import math

import pytest
from snapshot_builder import Scene

from hangless.monitor._protocol import JobInfo
from hangless.monitor.idle import _judge
from hangless.monitor.idle._judge import IdleJudge
from hangless.monitor.net._idle_messages import Idleness
from hangless.monitor.net._rank_ranges import to_ranges
from hangless.record._snapshot import Frame, Thread


def judge(size=4, **job):
    return IdleJudge(JobInfo("job", size, None, None, **job), lambda snapshot, verdict: verdict)


def host(remaining, ended=(), still_for=60.0, idle_timeout=math.inf, has_finished=False):
    return Idleness(still_for, to_ranges(remaining), to_ranges(ended), 30.0, idle_timeout, has_finished)


@pytest.mark.parametrize(
    ("others", "is_due"),
    [
        ([host([2, 3])], True),
        ([host([], ended=[2, 3])], True),
        ([host([2, 3], still_for=0.0)], False),
        ([host([], ended=[2, 3], still_for=5.0)], False),  # The others may only now learn of their end.
        ([host([2])], False),  # Rank 3 has not arrived.
        ([], False),  # The host is silent.
    ],
)
def test_a_job_is_idle_only_if_every_rank_is_known_to_be(others, is_due):
    assert judge().is_due([host([0, 1]), *others]) == is_due


def test_a_wide_job_fits_a_screen_and_its_odd_rank_comes_first():
    size = 2000
    upload = Thread("MainThread", (Frame("/home/me/save.py", 9, "upload"),))
    job = Scene(size).done(range(size)).threads(range(size)).threads(1500, main=upload).job()
    verdict = judge(size).decide([host(range(size), idle_timeout=60.0)], job).verdict
    assert verdict.culprits == ()
    assert len(verdict.message.splitlines()) < 20
    assert verdict.message.index("Rank 1500 (pid") < verdict.message.index("Ranks 0-1499, 1501-1999")


@pytest.mark.parametrize(
    ("hosts", "job", "stays"),
    [
        ([host(range(4), has_finished=True)], {}, False),  # A notebook.
        ([host(range(4), has_finished=True)], {"launcher_speaks": True}, True),
        ([host(range(4), has_finished=True, idle_timeout=600.0)], {}, True),
        ([host([0], ended=[1, 2, 3], has_finished=True)], {}, True),
        ([host([0], has_finished=True), host([], ended=[1, 2, 3])], {}, False),  # One of those has failed.
    ],
)
def test_ranks_that_have_left_are_watched_only_if_they_are_meant_to_exit(monkeypatch, hosts, job, stays):
    monkeypatch.setattr(_judge, "_FIRST_EXIT_TIMEOUT", 0.0)
    assert judge(**job).keeps_watching(hosts) == stays
