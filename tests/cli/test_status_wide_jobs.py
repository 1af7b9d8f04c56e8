"""`hangless status` on made-up snapshots of 4,096 ranks."""

import pytest
from command_line import invoke, invoke_json

from hangless.cli.status import _status
from hangless.cli.status._jobs import RunningJob
from hangless.cli.status._source import SnapshotReading, SnapshotSource
from hangless.record._snapshot import JobSnapshot, Kind, Membership, Operation, RankSnapshot, Site

SIZE = 4096
WORLD = Membership("w", "world", tuple(range(SIZE)), issued=7, completed=7)
ENTERED = Membership("w", "world", WORLD.members, issued=8, completed=7)


def half_are_away(rank):
    call = Operation(0, "w", 8, Kind.BARRIER, site=Site("\x1b[2J.py", rank, "step"), waiters=1, waited=3.0)
    return {"groups": (ENTERED,), "operations": (call,)} if rank % 2 else {"groups": (WORLD,)}


def chain(rank):
    call = Operation(0, "w", 0, Kind.RECV, peer=rank - 1, waiters=1, waited=3.0)
    return {"groups": (WORLD,), "operations": (call,) if rank else (), "stopped": rank == 0}


@pytest.mark.parametrize(
    ("fields", "awaited", "phrase"),
    [
        (half_are_away, (list(range(0, 128, 2)), 2048), "2048 ranks (1, 3, ...): waiting 3 s for 2048 ranks"),
        (chain, ([0], 1), "rank 0: stopped"),
    ],
)
def test_a_wide_job_fits_a_screen_and_its_json_is_linear(monkeypatch, fields, awaited, phrase):
    job = JobSnapshot(SIZE, 9.0, tuple(RankSnapshot(rank, **fields(rank)) for rank in range(SIZE)))
    monkeypatch.setattr(_status, "running_jobs", lambda: [RunningJob("wide", SIZE, "node0")])
    monkeypatch.setattr(SnapshotSource, "read", lambda self, stacks: SnapshotReading(job, "monitor", 0.0))
    text = invoke("status").stdout
    assert phrase in text
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 100
    assert "\x1b" not in text
    ranks = invoke_json("status", status=0)["ranks"]
    assert (len(ranks), ranks[1]["waits_for"], ranks[1]["waits_for_count"]) == (SIZE, *awaited)
