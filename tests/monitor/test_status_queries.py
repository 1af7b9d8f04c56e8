"""Queries from several hosts at once, as when a signal reaches all launchers of a job."""

from types import SimpleNamespace

from hangless.monitor.net._packing import unpack
from hangless.monitor.status._local import LocalStatus
from hangless.record._snapshot import Frame, JobSnapshot, RankSnapshot, Stacks, Thread


def one_rank():
    """Stands in for the observer of a host whose only rank has a watchdog that runs."""
    return SimpleNamespace(
        job=SimpleNamespace(world_size=1),
        ranks={0: SimpleNamespace(active=True, stopped=False, gil_held=False, ledger=object())},
        discover=lambda: None,
        snapshot=lambda history: JobSnapshot(1, 9.0, (RankSnapshot(0),)),
    )


def at_line(line):
    return Stacks(1.0, (Thread("MainThread", (Frame("train.py", line, "main"),)),))


def test_a_query_keeps_its_stacks_when_another_begins():
    status = LocalStatus(one_rank(), lambda rank, message: True, lambda: None)

    def stacks_of(query):
        [rank] = unpack(status.read(query, with_stacks=True), 1)
        return rank.stacks

    assert not status.collect_stacks("first")
    assert status.accept_stacks(0, at_line(10))
    assert status.collect_stacks("first")

    assert not status.collect_stacks("second")
    assert status.collect_stacks("first")
    assert (stacks_of("first"), stacks_of("second")) == (at_line(10), None)

    assert not status.collect_stacks("third")  # It shares the collection that is under way.
    assert status.accept_stacks(0, at_line(20))
    assert [stacks_of(query) for query in ("first", "second", "third")] == [*map(at_line, (10, 20, 20))]


def test_the_queries_of_a_thousand_hosts_share_one_collection():
    asked = []
    status = LocalStatus(one_rank(), lambda rank, message: not asked.append(rank), lambda: None)
    queries = [f"host {number}" for number in range(1000)]
    assert not any(map(status.collect_stacks, queries))
    status.accept_stacks(0, at_line(10))
    assert all(map(status.collect_stacks, queries))
    assert asked == [0]
