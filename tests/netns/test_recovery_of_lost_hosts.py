"""A job that uses `steps` loses a whole host, with its launcher and the snapshots in its memory."""

import pytest
from recovering_jobs import RecoveringJob

# Each launcher and each rank imports torch, which is slow on a busy machine.
pytestmark = pytest.mark.timeout(400)

SOON = {"HANGLESS_UNREACHABLE_AFTER": "5"}
# Torch's c10d rendezvous keeps the place of a lost host for the product of these, which is 15 s by default.
SHORT_KEEP_ALIVE = "keep_alive_interval=1,keep_alive_max_attempt=8"
RESTARTING = "hangless: starting the ranks again"


def lose_at(job, step, launcher):
    job.await_hold(step)
    job.destroy(launcher)
    job.release(step)


def check_went_on_from(step, job):
    """The loss may have come before the snapshot of that step was mirrored."""
    steps = {launcher.starts[-1][1] for launcher in job.launchers}
    assert steps in ({step - 1}, {step}), str(job)


@pytest.mark.integration
def test_ddp_has_the_same_bits_after_the_host_of_the_store_is_replaced(network, tmp_path):
    job = RecoveringJob(network, tmp_path, "c10d", "--max-restarts=1", env=SOON, ddp=True)
    job.hold_at(5)
    lost, survivor = job.start()
    lose_at(job, 5, lost)
    job.await_text(survivor, "To replace one that is lost")
    job.replace(lost)
    job.await_same_bits()
    check_went_on_from(5, job)
    [fault] = survivor.faults
    assert fault.startswith("in step 5") and fault.endswith("(unreachable)"), str(job)


def test_replacements_that_come_before_any_verdict_end_the_attempt(network, tmp_path):
    """First the host without the store is lost, and then the one with it."""
    env = {"HANGLESS_UNREACHABLE_AFTER": "300"}
    job = RecoveringJob(network, tmp_path, "static", "--max-restarts=2", "--watch", env=env)
    job.hold_at(4)
    job.hold_at(8)
    first, second = job.start()
    lose_at(job, 4, second)
    third = job.replace(second, 9)
    job.await_hold(8)
    check_went_on_from(4, job)
    assert "the host node1 of rank 1 has been replaced by another" in first.output, str(job)
    lose_at(job, 8, first)
    job.replace(first)
    job.await_same_bits()
    check_went_on_from(8, job)
    assert len(third.faults) == 1, str(job)


def test_three_hosts_get_over_two_losses_although_their_ranks_change(network, tmp_path):
    """The c10d rendezvous numbers hosts in the order of their addresses."""
    job = RecoveringJob(
        network, tmp_path, "c10d", "--max-restarts=2", hosts=3, conf=SHORT_KEEP_ALIVE, env=SOON
    )
    job.hold_at(4)
    job.hold_at(8)
    first, second, third = job.start()
    lose_at(job, 4, second)
    fourth = job.replace(second, 4)
    job.await_hold(8)
    check_went_on_from(4, job)
    assert [rank for rank, _ in third.starts] == [2, 1], str(job)
    lose_at(job, 8, third)
    job.await_text(fourth, RESTARTING)
    job.replace(third, 5)
    job.await_same_bits()
    check_went_on_from(8, job)
    assert [rank for rank, _ in fourth.starts] == [2, 1], str(job)
    assert len(first.faults) == 2, str(job)


@pytest.mark.parametrize(
    ("rendezvous", "index", "verdict"),
    [
        ("c10d", 1, "the launcher of rank 1 on node1 has been silent for 5 s"),
        ("static", 0, "the job's store cannot be reached"),
    ],
    ids=["another host", "the store's host"],
)
def test_a_host_is_missed_while_restarted_ranks_have_no_group_yet(
    network, tmp_path, rendezvous, index, verdict
):
    """The host is only cut off, and comes back by itself."""
    job = RecoveringJob(network, tmp_path, rendezvous, "--max-restarts=2", conf=SHORT_KEEP_ALIVE, env=SOON)
    job.plant(4, 1, "kill")
    for rank in range(2):
        job.plant("init", rank, "pass", "hold")
    launchers = job.start()
    job.await_hold("init")
    network.cut(launchers[index].host)
    job.await_text(launchers[1 - index], verdict)
    job.until(lambda: all(each.output.count(RESTARTING) == 2 for each in launchers))
    network.heal(launchers[index].host)
    job.await_same_bits()
    check_went_on_from(4, job)


def test_without_a_replacement_the_survivor_saves_all_ranks_and_gives_up(network, tmp_path):
    # Unlike `timeout`, this leaves the static rendezvous of the first attempt its usual time.
    words = ["--max-restarts=1", "--snapshot-dir=saved"]
    job = RecoveringJob(network, tmp_path, "static", "--watch", *words, conf="join_timeout=6", env=SOON)
    job.hold_at(5)
    lost, survivor = job.start()
    lose_at(job, 5, lost)
    job.await_end(1)
    assert "hangless: the job's hosts have not all come back within 6" in survivor.output, str(job)
    job.replace(lost)
    job.launchers.remove(survivor)
    job.launch(survivor.host, survivor.index)
    job.await_same_bits()
    check_went_on_from(5, job)


def test_sigterm_has_a_waiting_survivor_save_all_ranks(network, tmp_path):
    """A firewall keeps the monitors apart, so that only the launcher can notice the loss."""
    words = ["--max-restarts=1", "--snapshot-dir=saved"]
    env = SOON | {"HANGLESS_PORTS": "29600-29619"}
    job = RecoveringJob(network, tmp_path, "c10d", *words, ranks=2, env=env)
    for host in job.hosts:
        host.block("29600-29609")  # Mirrors take their ports from the high end.
    job.hold_at(5)
    survivor, lost = job.start()
    lose_at(job, 5, lost)
    job.await_text(survivor, RESTARTING)
    survivor.process.terminate()
    job.await_end(143)
    assert survivor.faults == ["in step 5: ranks 2-3 on node1 (unreachable)"], str(job)
    [manifest] = tmp_path.glob("saved/step-[45]-*/manifest.json")
    assert len(list(manifest.parent.glob("rank-*.safetensors"))) == 4


FAILS_ONCE = """
from hangless.recovery.keeper._meeting import Meeting

fetch_missing = Meeting._fetch_missing

def fetch_and_fail(*args):
    Meeting._fetch_missing = fetch_missing
    fetch_missing(*args)
    raise OSError("the link has failed")

Meeting._fetch_missing = fetch_and_fail
"""


def test_a_replacement_whose_fetch_fails_tries_again_and_no_snapshot_is_lost(network, tmp_path):
    job = RecoveringJob(network, tmp_path, "static", "--max-restarts=1")
    job.hold_at(9)
    survivor, lost = job.start()
    job.await_hold(9)
    job.destroy(lost)
    job.release(9)
    replacement = job.launch(network.add(9), 1, prelude=FAILS_ONCE)
    job.await_same_bits()
    assert "the link has failed. Trying again." in survivor.output, str(job)
    assert replacement.starts in ([(1, 8)], [(1, 9)]), str(job)
