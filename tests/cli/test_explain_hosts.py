"""`hangless explain` on what one host keeps of a job on several."""

import os

from command_line import invoke, invoke_json

from hangless.record import _notes as notes
from hangless.record._folders import create_ledger_file
from hangless.record._report import add_to_report
from hangless.record._snapshot import JobSnapshot, Kind, Membership, Operation, RankSnapshot, Silence
from hangless.record._verdict import Cause, Verdict
from hangless.record._writer import LedgerWriter

WORLD = Membership("0", "0", (0, 1, 2, 3), "default_pg", issued=1, completed=0)
LOST = Verdict(Cause.UNREACHABLE, (1, 2, 3), "ranks 1-3 cannot be reached")


def write_ledger(folder, *events):
    identity = notes.Identity("job", 0, 4, "node0", os.getpid(), 0, 10, 480.0)
    ledger = LedgerWriter(create_ledger_file(folder, 0), identity)
    for note in (notes.SpansHosts(), notes.Joined(0, WORLD), *events):
        ledger.note(note)
    ledger.close(0)


def test_ranks_on_other_hosts_are_unseen_and_not_absent(tmp_path):
    write_ledger(tmp_path)
    found = invoke_json("explain", tmp_path, status=0)
    assert (found["cause"], found["missing_ranks"], found["warnings"]) == (None, [1, 2, 3], [])
    assert "a fault may lie with ranks 1-3" in found["message"]
    assert "ranks 1-3: no record on this host" in invoke("explain", tmp_path).stdout


def test_a_verdict_in_the_ledgers_is_shown(tmp_path):
    write_ledger(tmp_path, notes.Failed(0, LOST, 1.0, 1, 0))
    found = invoke_json("explain", tmp_path, status=1)
    assert (found["cause"], found["culprits"]) == ("unreachable", [1, 2, 3])


def test_a_report_shows_silent_ranks_and_the_engines_error(tmp_path):
    call = Operation(1, "0", 1, Kind.BARRIER, waiters=1)
    silence = Silence(15.0, 15.0)
    broken = Operation(1, "0", 1, Kind.BARRIER, waiters=1, error="reset by \x1b[2Jpeer")
    ranks = (
        RankSnapshot(0, "node0", 10, groups=(WORLD,), operations=(broken,)),
        RankSnapshot(1, "node1", 11, groups=(WORLD,), operations=(call,), stopped=True, silence=silence),
        *(RankSnapshot(rank, "node2", has_ledger=False, silence=silence) for rank in (2, 3)),
    )
    add_to_report(tmp_path, LOST, JobSnapshot(4, 100.0, ranks))
    text = invoke("explain", tmp_path).stdout
    assert "The engine said: reset by \\x1b[2Jpeer" in text
    assert "rank 1 (pid 11 on node1): out of reach, last contact 15 s ago" in text
    assert "Last known calls" in text
    assert "ranks 2-3 on node2: out of reach, last contact 15 s ago" in text
