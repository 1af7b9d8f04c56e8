"""Hosts that fell silent or were never heard, and connections that broke."""

import pytest
from msgspec.structs import replace
from snapshot_builder import NOW, Scene, says

from hangless.diagnosis._notices import failure_notices
from hangless.diagnosis._post_mortem import post_mortem
from hangless.diagnosis._survivors import left_out
from hangless.diagnosis.model._silent_hosts import as_dead, calls_confirm_death
from hangless.record._snapshot import Abort, Death, Departure, Failure, Grace, Kind, Signal
from hangless.record._verdict import Cause, Verdict

RESET = "Connection reset by peer"
TIMED_OUT = {"waited": 60.1}


def broken(ago):
    return {"error": RESET, "error_at": NOW - ago}


def test_a_lost_host_is_named_once_a_call_has_been_blocked_as_long():
    assert Scene(4).call([0, 1], waited=5.0).silent([2, 3], 600.0).findings() == []
    assert Scene(4).call([0, 1], waited=50.0).silent([2, 3], 14.0).findings() == []
    finding = Scene(4).call([0, 1], waited=14.5).silent([2, 3], 15.0).failure(Cause.UNREACHABLE, [2, 3])
    says(finding, "ranks 2-3 on node9 cannot be reached", "last contact 15 s ago", "train.py:88")


def test_a_broken_call_waits_only_for_the_silence():
    scene = Scene(3).call(0, waited=3.0, **broken(3.0)).call(1, waited=3.0)
    assert scene.silent(2, 14.0).findings() == []
    says(scene.silent(2, 15.0).failure(Cause.UNREACHABLE, [2]), RESET)


def test_no_call_times_out_while_a_monitor_may_be_replaced():
    scene = Scene(2).call(0, **TIMED_OUT)
    assert scene.silent(1, 5.0, monitor_may_return=True).findings() == []
    scene.silent(1, 15.0, monitor_may_return=True).failure(Cause.UNREACHABLE, [1])
    Scene(3).call(0).set(1, death=Death(80.0)).silent(2, 5.0, monitor_may_return=True).failure(
        Cause.DIED, [1]
    )


def test_a_closed_port_proves_a_death_only_with_the_evidence_of_a_call():
    def confirms(scene, refused_since=NOW - 5):
        return calls_confirm_death(scene.job().ranks, [scene.silent(2).ranks[2]], refused_since)

    assert confirms(Scene(3).call(0, **broken(0.1)), refused_since=None)
    assert not confirms(Scene(3).call(0))
    assert not confirms(Scene(3).group("pair", [0, 1]).call(0, group="pair", **broken(0.1)))
    assert confirms(Scene(3).call(0, on_stream=True))
    assert not confirms(Scene(3).call(0, on_stream=True), refused_since=NOW - 1)
    assert not confirms(Scene(3).call(0, on_stream=True), refused_since=None)


def test_ranks_that_ended_with_their_monitor_died_unless_one_had_raised():
    def ended(scene):
        scene.call(0, **broken(0.1)).silent([1, 2], 0.5)
        scene.ranks.update({rank: as_dead(scene.ranks[rank], NOW - 0.1) for rank in (1, 2)})
        return scene

    says(ended(Scene(3)).failure(Cause.DIED, [1, 2]), "together with its monitor")
    raised = Departure(NOW - 0.5, "exited", failure=Failure("ValueError", "a bad batch"))
    ended(Scene(3).set(2, left=raised)).failure(Cause.RAISED, [2])


def test_what_a_silent_rank_did_last_proves_nothing():
    assert Scene(2).call(1, waited=500.0).silent(1).findings() == []
    assert Scene(2).call(0, Kind.RECV, peer=1).call(1).threads([0, 1]).silent(1, 5.0).findings() == []
    for past in (Scene(2).call(1), Scene(2).done(1), Scene(2).set(1, stopped=True)):
        past.call(0, **TIMED_OUT).silent(1, 5.0).failure(Cause.UNREACHABLE, [1])


def test_what_cannot_be_undone_still_holds():
    Scene(3).call(0).set(1, death=Death(80.0)).silent([1, 2]).failure(Cause.DIED, [1])
    Scene(3).call(0).set(1, left=Departure(80.0, "exited")).silent([1, 2]).failure(Cause.EXITED, [1])
    Scene(3).view(1, abort=Abort(80.0)).silent([1, 2]).failure(Cause.ABORTED, [1])
    told = Scene(2).view([0], verdict=Verdict(Cause.UNREACHABLE, (1,), "lost"))
    assert told.silent(1).findings() == []


def test_a_chain_leads_to_the_lost_host_and_other_groups_work_on():
    scene = Scene(5).group("near", [0, 1]).group("far", [1, 2]).group("apart", [3, 4])
    scene.call(0, group="near", waited=1.0).call(1, group="far", waited=20.0).call(3, group="apart")
    scene.silent(2).failure(Cause.UNREACHABLE, [2], ["near", "far"])


def test_a_transfer_needs_only_its_peer():
    assert Scene(3).call(0, Kind.SEND, peer=1, waited=30.0).silent(2).findings() == []
    Scene(3).call(0, Kind.SEND, peer=2, waited=30.0).silent(2).failure(Cause.UNREACHABLE, [2])
    assert Scene(3).call(0, Kind.RECV, waited=30.0).silent(2).findings() == []
    Scene(3).call(0, Kind.RECV, **TIMED_OUT).silent(2).failure(Cause.UNREACHABLE, [2])
    Scene(2).call(0, Kind.RECV, waited=30.0).silent(1).failure(Cause.UNREACHABLE, [1])
    Scene(3).call(0, Kind.RECV, **TIMED_OUT).firewalled([2]).failure(Cause.TRANSPORT, [])


def test_hosts_lost_together_are_named_together():
    scene = Scene(4).call(0, waited=20.0).silent(1, 15.0, host="a").silent(2, 14.1, host="b")
    says(scene.silent(3, 2.0, host="c").failure(Cause.UNREACHABLE, [1, 2]), "on 2 hosts", "on a", "on b")


@pytest.mark.parametrize("limit", [600.0, None])
def test_a_shorter_timeout_names_the_host_unless_a_beat_is_merely_late(limit):
    def waiting(waited, silence):
        return Scene(3).call([0, 1], waited=waited).silent(2, silence, limit)

    waiting(60.0, 3.0).failure(Cause.UNREACHABLE, [2])
    assert waiting(60.0, 0.6).findings() == []
    waiting(60.7, 1.3).failure(Cause.UNREACHABLE, [2])
    says(waiting(60.9, 0.6).failure(Cause.TRANSPORT, []), "cannot be seen")
    assert waiting(65.0, 30.0).set(2, graces=(Grace(10.0, "saving", 30.0),)).findings() == []


def test_a_wait_for_a_silent_host_is_logged():
    scene = Scene(2, warn_after=5.0).call(0).silent(1, 9.0)
    says(scene.warning(Cause.UNREACHABLE, [1]), "slow wait: rank 1 on node9 cannot be reached")


def test_behind_a_firewall_only_what_can_be_seen_is_named():
    assert Scene(3).call([0, 1], waited=59.0).firewalled([2]).findings() == []
    finding = Scene(3).call([0, 1], **TIMED_OUT).firewalled([2]).failure(Cause.TRANSPORT, [])
    says(finding, "rank 2 on node9 cannot be seen", "the fault may lie with them")
    assert "No rank is at fault" not in finding.verdict.message
    assert Scene(3).call([0, 1], **broken(0.5)).firewalled([2]).findings() == []
    says(Scene(3).call([0, 1], **broken(1.0)).firewalled([2]).failure(Cause.TRANSPORT, []), RESET, "node9")
    Scene(3).call(0, **TIMED_OUT).firewalled([2]).failure(Cause.ABSENT, [1])
    Scene(3).call(0).set(1, death=Death(99.0)).firewalled([2]).failure(Cause.DIED, [1])
    sends = Scene(3).call(0, Kind.SEND, peer=1).call(1, Kind.SEND, peer=0).threads([0, 1])
    sends.firewalled([2]).failure(Cause.DEADLOCK, [])


def test_a_signal_to_all_that_can_be_seen_blames_nobody():
    scene = Scene(3).view([0, 1], abort=Abort(99.0, interrupted=True)).firewalled([2])
    assert scene.failure(Cause.ABORTED, []).blameless


def test_a_signal_gets_longer_to_cross_hosts():
    scene = Scene(2).set([0, 1], spans_hosts=True).call(0).set(1, death=Death(99.9, "SIGTERM"))
    assert scene.findings() == []
    scene.failure(Cause.DIED, [1], now=NOW + 0.2)
    assert scene.set(0, signal=Signal("SIGTERM", NOW)).failure(Cause.ABORTED, []).blameless


@pytest.mark.parametrize(("size", "culprits"), [(5, [3]), (6, [])])
def test_a_vote_counts_only_if_silent_ranks_cannot_overturn_it(size, culprits):
    hidden = range(4, size)
    Scene(size).call([0, 1, 2]).call(3, count=7).firewalled(hidden).failure(Cause.MISMATCH, culprits)
    scene = Scene(size).group("a", [0, 1, 2], name="1").group("b", [2, 3], on=[3], name="1")
    scene.firewalled(hidden).failure(Cause.MISMATCH, culprits, ["a", "b"])


@pytest.mark.parametrize(("size", "culprits"), [(4, [0]), (5, [])])
def test_silent_ranks_may_be_waiting_on_the_smaller_side_of_a_deadlock(size, culprits):
    scene = Scene(size + 1).group("near", range(4)).call(0).call([1, 2, 3], group="near").threads(range(4))
    scene.firewalled(range(4, size + 1)).failure(Cause.DEADLOCK, culprits, ["world", "near"])


def test_a_mismatch_that_only_the_engine_saw():
    scene = Scene(3).call([0, 1], waited=0.1, mismatch=True, error="rank 2 called broadcast")
    says(scene.firewalled([2]).failure(Cause.MISMATCH, []), "different calls", "rank 2 called broadcast")
    assert scene.silent(2, 0.5).findings() == []


def test_a_rank_that_went_with_its_last_bytes_is_named():
    def went(**how):
        return Scene(3).done(2).call([0, 1], **broken(0.3)).set(2, **how)

    exited = Departure(99.0, "exited")
    went(death=Death(99.7)).failure(Cause.DIED, [2])
    went(left=exited).failure(Cause.EXITED, [2])
    # It may have left in good order, and rank 1 be the one that broke the connection.
    assert went(left=exited).set(1, heartbeat_at=99.6).findings() == []
    assert went(left=exited).silent(1, 2.0).findings() == []


def test_an_error_that_nothing_explains_does_not_wait_for_the_timeout():
    assert Scene(2).call([0, 1], **broken(0.9)).findings() == []
    says(Scene(2).call([0, 1], **broken(1.0)).failure(Cause.TRANSPORT, []), RESET, "No rank is at fault")
    no_news = Scene(2).call(0, **broken(1.5)).call(1).set(1, heartbeat_at=98.0)
    assert no_news.findings() == []
    no_news.failure(Cause.TRANSPORT, [], now=NOW + 1)
    says(Scene(2).call([0, 1], **TIMED_OUT, **broken(0.1)).failure(Cause.TRANSPORT, []), RESET)


def test_a_shrink_leaves_out_lost_hosts_only():
    scene = Scene(6).silent(1).silent([2, 3], 3.0).firewalled([4])
    scene.view(0, verdict=Verdict(Cause.UNREACHABLE, (2, 5), "lost"))
    assert list(left_out(scene.job(), "world", range(6))) == [1, 2]


def test_no_notice_speaks_for_a_lost_host():
    scene = Scene(3).call([0, 1], waited=20.0).silent(2)
    [notice] = failure_notices(scene.job(), scene.failure(Cause.UNREACHABLE, [2]), {})
    assert notice.startswith("ranks 0-1: the failure is here (unreachable)")


def test_a_post_mortem_of_one_host_does_not_blame_the_others():
    def of_first_host(scene):
        job = scene.set([0, 1], spans_hosts=True).job()
        verdict = post_mortem(replace(job, ranks=job.ranks[:2]))
        return verdict and (verdict.cause, verdict.culprits)

    assert of_first_host(Scene(4).call([0, 1])) is None
    assert of_first_host(Scene(4).call([0, 1], **broken(5.0))) is None
    assert of_first_host(Scene(4).call(0)) == (Cause.ABSENT, (1,))
    raised = Departure(99.0, "exited", failure=Failure("ValueError", "bad batch"))
    assert of_first_host(Scene(4).set([0, 1], left=raised)) == (Cause.RAISED, (0,))
    told = Verdict(Cause.UNREACHABLE, (2, 3), "lost")
    assert of_first_host(Scene(4).view(0, verdict=told)) == (Cause.UNREACHABLE, (2, 3))


def test_a_message_may_be_on_its_way_when_its_sender_has_left():
    def sender_left(at, matched=1, **receive):
        scene = Scene(2).call(0, Kind.RECV, peer=1, matched=matched, **receive)
        return scene.set(1, spans_hosts=True, left=Departure(at, "exited"))

    assert sender_left(99.5).findings() == []
    sender_left(98.9).failure(Cause.EXITED, [1])
    sender_left(99.5, matched=None).failure(Cause.EXITED, [1])
    sender_left(99.5, **broken(0.4)).failure(Cause.EXITED, [1])


def test_the_creation_of_a_group_can_break_too():
    def creating():
        scene = Scene(2).group("new", [0, 1], on=[0], issued=-1, completed=-1)
        return scene.call(0, Kind.CREATE, "new", waited=1.5, **broken(1.5))

    says(creating().failure(Cause.TRANSPORT, [], ["new"]), RESET)
    assert creating().set(1, heartbeat_at=98.0).findings() == []
    creating().silent(1).failure(Cause.UNREACHABLE, [1], ["new"])


def test_a_broken_connection_does_not_clear_a_rank_whose_host_has_not_been_found_yet():
    scene = Scene(2).call(0, **broken(3.0))
    del scene.ranks[1]
    finding = scene.failure(Cause.TRANSPORT, [])
    says(finding, "Nothing is known here of rank 1")
    assert "No rank is at fault" not in finding.verdict.message
