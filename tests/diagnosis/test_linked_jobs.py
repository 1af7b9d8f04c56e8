"""A server job of two ranks, whose rank 0 is rank 1 of a side group. Rank 0 of that is a trainer."""

from snapshot_builder import NOW, SAVE, Scene, says

from hangless.diagnosis._merged_jobs import diagnose_across
from hangless.monitor._protocol import JobInfo
from hangless.monitor.verdicts import _linked_jobs, _trace_wait
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._notifier import Notifier
from hangless.record._snapshot import Frame, Kind, Link, Thread

SIDE = 'side group "weights"'
LISTENER = Thread("listener", (Frame(SAVE.file, SAVE.line, SAVE.function),))


def server_and_side():
    """Server rank 1 has timed out waiting for rank 0, which waits for the trainer."""
    server = Scene(2).call(1, waited=61.0)
    server.set(0, links=(Link(SIDE, 1, 2, "s"),), waits_elsewhere=True)
    side = Scene(2).call(1, Kind.BARRIER, site=SAVE, waited=62.0, timeout=600.0)
    side.set(0, links=(Link("job T", 3, 4, "t", is_home=True),))
    side.set(1, links=(Link("job V", 0, 2, "v", is_home=True),))
    return server, side


def test_a_rank_that_waits_in_a_job_out_of_sight_is_not_blamed():
    server, _ = server_and_side()
    says(server.failure("absent", []), f"Rank 0 is waiting in {SIDE}", "run hangless status on node7")


def test_a_rank_of_an_unread_job_is_named_by_its_rank_there():
    server, side = server_and_side()
    server.threads(0, main=LISTENER)
    [finding] = diagnose_across(server.job(), {SIDE: side.job()})
    assert (finding.verdict.culprits, finding.groups, finding.waiting) == ((), {"world"}, (0, 1))
    assert finding.verdict.message.startswith("rank 3 of job T ")


def test_a_rank_whose_watched_calls_are_old_is_not_blamed_from_another_job():
    server = Scene(3).call(1, waited=61.0).view([0, 1, 2], members=(0, 1))
    server.set(0, links=(Link(SIDE, 0, 2, "s"),), waits_elsewhere=True)
    server.set(2, links=(Link(SIDE, 1, 2, "s"),), groups=())
    side = Scene(2, watched=True).call(0, Kind.BARRIER, site=SAVE, waited=62.0, timeout=600.0)
    side.set(0, links=(Link("job V", 0, 3, "v", is_home=True),), sampled_at=NOW)
    side.set(1, links=(Link("job V", 2, 3, "v", is_home=True),))
    for sampled_at, culprits in [(NOW, (2,)), (NOW - 500, ())]:
        [finding] = diagnose_across(server.job(), {SIDE: side.set(1, sampled_at=sampled_at).job()})
        assert finding.verdict.culprits == culprits


def test_a_thread_that_waits_for_weights_does_not_excuse_a_late_main_thread():
    server, side = server_and_side()
    server.threads(0, LISTENER, taken_at=NOW)
    [finding] = diagnose_across(server.job(), {SIDE: side.job()})
    assert finding.verdict.culprits == (0,)


def test_a_verdict_comes_although_each_round_outlasts_a_reading(monkeypatch):
    server, side = server_and_side()
    monkeypatch.setattr(_linked_jobs, "_MAX_AGE", 0.0)
    monkeypatch.setattr(_linked_jobs, "ask_monitor", lambda *_, **__: True)
    monkeypatch.setattr(_linked_jobs, "snapshot_of", lambda *_, **__: side.job())
    monkeypatch.setattr(_trace_wait, "_TRACE_TIMEOUT", 0.0)
    diagnoser = Diagnoser(JobInfo("v", 2, None, None, title="job V"), Notifier(lambda rank, message: True))
    in_full = False
    for _ in range(5):  # As a coordinator does, it gets the history only in the round after asking for it.
        in_full = not diagnoser.diagnose(server.job(), in_full=in_full)
        diagnoser._linked_jobs._reader.join()
    assert diagnoser.decided["world"].message.startswith("rank 3 of job T ")
