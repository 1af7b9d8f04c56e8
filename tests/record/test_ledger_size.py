"""A ledger stays small whatever its rank does, and a reader still sees all that is going on."""

import contextlib
import itertools
import logging
import os
import random
import resource
import signal
import threading

import pytest

from hangless import _native
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._graces import merge_older, time_in_graces
from hangless.record._reader import open_ledger
from hangless.record._snapshot import Arguments, Departure, Grace, Membership, Site, Stacks, Thread
from hangless.record._verdict import Cause, Verdict
from hangless.record._writer import LedgerWriter

SITE = Site("/a/long/path/" * 10, 1, "step")
LEFT = Departure(1.0, "destroyed the group", SITE)


class Rank:
    """Rank 0 of two, in its default group. It writes notes as a real one does."""

    def __init__(self, path):
        self.path = path
        identity = notes.Identity("job", 0, 2, "host", 1, 1, 100, 480.0)
        self.ledger = LedgerWriter(os.open(path, os.O_RDWR | os.O_CREAT), identity)
        self.note = self.ledger.note
        self.indexes = itertools.count(1)
        self.world = self.join()

    def join(self, members=(0, 1)):
        index = next(self.indexes)
        self.note(notes.Joined(index, Membership(f"key {index}", str(index), members, site=SITE)))
        return index

    def leave(self, group):
        self.note(notes.LeftGroup(group, LEFT, 1, 1))

    def grace(self, reason="saving"):
        """A grace of one second, in every other second."""
        index = next(self.indexes)
        self.note(notes.Graced(index, Grace(60, reason, 2.0 * index)))
        self.note(notes.Graced(index, Grace(60, reason, 2.0 * index, 2.0 * index + 1)))

    def fail_a_group(self):
        group = self.join()
        self.note(notes.Failed(group, Verdict(Cause.ABORTED, (1,), f"{group} " * 200), 1.0, 1, 1))
        self.leave(group)

    def compact(self):
        with self.reader() as reader:
            generation = reader.header().generation
            while reader.header().generation == generation:
                self.grace("x" * 200)

    def reader(self):
        return contextlib.closing(open_ledger(self.path))

    def snapshot(self):
        """What a monitor sees that has only just started."""
        with self.reader() as reader:
            return reader.snapshot()


@pytest.fixture
def rank(tmp_path):
    rank = Rank(tmp_path / "ledger")
    yield rank
    rank.ledger.close(layout.CLOSED)


@contextlib.contextmanager
def no_growth(rank):
    """No file may grow beyond the ledger's size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (rank.path.stat().st_size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


STEPS = {
    "graces": lambda rank: rank.grace("\U0001f4be" * 200),
    "graces that never end": lambda rank: rank.note(notes.Graced(next(rank.indexes), Grace(1, "x" * 200, 1))),
    "groups": lambda rank: rank.leave(rank.join()),
    "groups of others": lambda rank: rank.join(tuple(range(1, 100))),
    "failed groups": Rank.fail_a_group,
    "sites": lambda rank: rank.note(notes.NewSite(next(rank.indexes), SITE)),
    "errors": lambda rank: rank.note(notes.Broken(next(rank.indexes), "x" * 1000)),
    "arguments": lambda rank: rank.note(notes.Described(next(rank.indexes), Arguments(text="x" * 1000))),
    "departures": lambda rank: rank.note(notes.LeftJob(LEFT)),
}


@pytest.mark.parametrize("may_grow", [True, False])
@pytest.mark.parametrize("step", STEPS)
def test_the_size_levels_off_and_what_goes_on_is_kept(rank, step, may_grow):
    rank.note(notes.Graced(next(rank.indexes), Grace(3600, "evaluating", 1.0)))
    sizes = {}
    with contextlib.nullcontext() if may_grow else no_growth(rank), rank.reader() as reader:
        while len(sizes) < 6:
            STEPS[step](rank)
            sizes[reader.header().generation] = rank.path.stat().st_size
    assert len(set(list(sizes.values())[-3:])) == 1
    assert max(sizes.values()) < 3 * 2**20
    snapshot = rank.snapshot()
    assert (snapshot.groups[0].name, snapshot.groups[0].left, snapshot.unrecorded) == ("1", None, 0)
    assert snapshot.graces[0] == Grace(3600, "evaluating", 1.0)


def test_open_groups_and_the_first_verdict_stay(rank):
    rank.fail_a_group()
    still_open = [rank.join() for _ in range(2000)]
    for _ in range(300):
        rank.fail_a_group()
    rank.compact()
    _, first, *groups = rank.snapshot().groups
    assert first.verdict.message.startswith("2 2")
    assert [int(group.name) for group in groups if not group.left] == still_open


def test_a_pending_call_keeps_its_line_and_its_error(rank):
    dropped = set()
    rank.ledger.on_sites_dropped = dropped.update
    for index in range(1, 3001):
        rank.note(notes.NewSite(index, Site("train.py", index, "step")))
        rank.note(notes.Broken(index, f"error {index}"))
        if index == 1:
            entry = _native.Entry(rank.ledger.native, rank.world, 1, layout.BARRIER, 1, 0, 1)
    rank.compact()
    [call] = rank.snapshot().operations
    assert (call.site.line, call.error) == (1, "error 1")
    assert dropped == set(range(2, 3001 - 1024))
    entry.finish(True)


def test_a_reader_that_follows_remembers_a_group_that_was_left_until_told_to_forget(rank):
    needed, finished, unseen = rank.join(), rank.join(), rank.join()
    rank.leave(needed)
    rank.leave(finished)
    with rank.reader() as reader:
        reader.forget_groups({f"key {finished}"})
        rank.compact()
        assert [int(group.name) for group in reader.snapshot().groups] == [rank.world, needed, unseen]
        rank.leave(unseen)
        for _ in range(300):
            rank.leave(rank.join())
        rank.compact()
        still_known = {int(group.name): group.left for group in reader.snapshot().groups}
    assert still_known[needed] == LEFT
    assert finished not in still_known
    assert unseen not in still_known  # Or it would look open for good.


def test_a_grace_is_noted_although_nothing_else_has_room(rank, caplog):
    with no_growth(rank), caplog.at_level(logging.WARNING, "hangless"):
        for _ in range(2000):
            rank.join()
        for _ in range(200):
            rank.grace("\U0001f4be" * 200)
        rank.note(notes.Graced(next(rank.indexes), Grace(3600, "evaluating", 1e6)))
    snapshot = rank.snapshot()
    assert (snapshot.graces[-1].reason, snapshot.unrecorded) == ("evaluating", 1)
    assert time_in_graces(snapshot.graces, 0) == 200
    [warning] = caplog.messages
    assert "ledger is full" in warning


def test_a_long_wait_gets_credit_for_all_graces_and_little_more():
    rng = random.Random(0)
    times = list(itertools.accumulate(rng.expovariate(1) for _ in range(10_000)))
    graces = [Grace(60, "", began, ended) for began, ended in zip(times[::2], times[1::2], strict=True)]
    merged = {}
    for index, grace in enumerate(graces):
        merged[index] = grace
        if index % 100 == 99:
            merged = merge_older(merged, 8)
    assert len(merged) < 80
    for since in [0, *rng.sample(times, 20)]:
        excess = time_in_graces(merged.values(), since) - time_in_graces(graces, since)
        assert -1e-6 < excess <= (times[-1] - since) / 4


def test_a_reader_never_misses_a_note_while_they_move(rank):
    rank.note(notes.Graced(next(rank.indexes), Grace(3600, "evaluating", 1.0)))
    writer = threading.Thread(target=lambda: [rank.compact() for _ in range(20)])
    writer.start()
    with rank.reader() as follower:
        while writer.is_alive():
            for snapshot in (follower.snapshot(), rank.snapshot()):
                assert (len(snapshot.groups), snapshot.graces[0].reason) == (1, "evaluating")


def test_a_signal_handler_may_write_a_note_in_the_middle_of_another(rank):
    joined = []
    previous = signal.signal(signal.SIGVTALRM, lambda *_: joined.append(rank.join()))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.005)
    try:
        while len(joined) < 40:
            rank.compact()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert sorted(int(group.name) for group in rank.snapshot().groups) == sorted([rank.world, *joined])


def test_the_latest_trace_that_fits_is_kept(rank):
    entry = _native.Entry(rank.ledger.native, rank.world, 1, layout.BARRIER, 1, 0, 1)
    fits = [rank.ledger.trace(Stacks(1e9, (Thread(name),))) for name in ("first", "second", "x" * 40_000)]
    assert fits == [True, True, False]
    rank.compact()
    assert rank.snapshot().operations[0].stack.name == "second"
    entry.finish(True)
