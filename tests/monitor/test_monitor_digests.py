"""CUDA calls that disagree and finish all the same."""

import time

import pytest
from waiting import until

from hangless.monitor.local._digests import DigestTable, without_checkpoints
from hangless.record._snapshot import Kind, Operation, RankSnapshot, State

LAYOUTS = ["aaa", "aab", "abb", "abc"]


@pytest.fixture
def gpus(start):
    def begin(layout, unreachable_after=600.0):
        job = start(layout, unreachable_after)
        job.do(job.ranks, "join", group="world/cuda", members=list(job.ranks))
        if job.names[1:]:
            job.await_heartbeats()
        return job

    return begin


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mismatch_is_found_when_nothing_is_pending(gpus, layout):
    job = gpus(layout, 3.0)
    job.do([0, 1], "launch", calls=10)
    job.do([2], "launch", calls=10, odd_at=6)
    message = job.verdict(job.ranks, "mismatch", (2,))
    assert "CUDA operation 6)" in message
    assert "float32[7]" in message


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mismatch_is_found_at_full_speed(gpus, layout):
    job = gpus(layout, 3.0)
    since = time.monotonic()
    job.do([0, 1], "keep_launching", since=since)
    job.do([2], "keep_launching", since=since, odd_at=4100)
    assert "cannot be trusted" in job.verdict(job.ranks, "mismatch", (2,))


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_a_rank_that_ran_past_a_stalled_call_is_compared(gpus, layout):
    job = gpus(layout, 3.0)
    job.do([0], "launch", calls=7)
    job.do([1], "launch", calls=2, odd_at=2, hangs=True)
    assert "CUDA operation 2)" in job.verdict(job.ranks, "mismatch", ())


@pytest.mark.parametrize("layout", ["aaa", "abc"])
def test_a_mismatch_in_the_last_call_is_printed_after_the_ranks_have_gone(gpus, layout):
    job = gpus(layout, 3.0)
    for number, rank in job.ranks.items():
        rank.do("launch_and_leave", calls=3, odd_at=3 if number == 2 else None)
    until(lambda: not job.monitors())
    until(lambda: "rank 2 called all_reduce with different arguments" in "".join(map(job.output, layout)))


def test_a_healthy_job_costs_a_few_digests_a_heartbeat_and_ends_in_silence(gpus):
    job = gpus("aab", 10.0)
    job.do(job.ranks, "keep_launching", since=time.monotonic())
    began = time.monotonic()
    before = job.proxy.bytes
    job.await_heartbeats()
    assert job.proxy.bytes - before < 1000 * (time.monotonic() - began)
    job.do(job.ranks, "leave")
    until(lambda: not job.monitors())
    assert not job.events("Fail")
    assert not any(map(job.output, "ab"))


def test_a_digest_table_stays_small_and_keeps_what_is_still_reported():
    table = DigestTable()
    for seq in range(4097, 5000):
        assert not table.add({"g": {4096: 1, seq: seq}})
    assert not table.add({"g": {4097: 0}})
    assert table.add({"g": {4096: 2}, "h": {4096: 2}}) == {"g"}


def test_checkpoints_travel_only_for_a_disputed_group():
    calls = (Operation(id, "gh"[id % 2], id, Kind.BARRIER, State.DONE, on_stream=True) for id in range(6))
    rank = without_checkpoints(RankSnapshot(0, operations=tuple(calls)), 0, {"h"})
    assert [call.id for call in rank.operations] == [1, 3, 4, 5]
