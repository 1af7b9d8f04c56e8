"""A job that uses `steps` on several hosts, all of which stay: its ranks fail, or it is told to stop."""

import re
import signal
import time

import pytest
from recovering_jobs import STEPS, RecoveringJob

# Each launcher and each rank imports torch, which is slow on a busy machine.
pytestmark = pytest.mark.timeout(400)


def test_a_healthy_job_ends_well_and_hangless_says_nothing(network, tmp_path):
    env = {"HANGLESS_SNAPSHOT_EVERY": "auto"}
    job = RecoveringJob(network, tmp_path, "static", env=env)
    launchers = job.start()
    job.await_same_bits()
    for launcher in launchers:
        assert not re.search("hangless|Traceback|TCPStore", launcher.output), str(job)


@pytest.mark.parametrize(
    ("rendezvous", "words"), [("c10d", []), ("static", ["--watch"])], ids=["ours", "watch"]
)
def test_all_hosts_restart_after_a_kill_a_hang_and_a_failure_at_the_end(network, tmp_path, rendezvous, words):
    job = RecoveringJob(network, tmp_path, rendezvous, "--max-restarts=3", *words)
    job.plant(3, 1, "kill")
    job.plant(7, 0, "hang")
    job.plant(7, 1, "hold-and-hurry")
    job.plant("end", 1, "hold-and-kill")
    first, second = job.start()
    job.await_text(first, "has the same bits")
    job.release("end")
    job.await_same_bits()
    for launcher in (first, second):
        steps = [step for _, step in launcher.starts]
        assert steps == [0, pytest.approx(2.5, abs=0.5), 7, STEPS], str(job)
        killed, hung, at_end = launcher.faults
        assert killed.endswith("rank 1 on node1 (died)"), str(job)
        assert hung == "in step 7: rank 0 on node0 (absent)", str(job)
        assert at_end == "after the loop: rank 1 on node1 (died)", str(job)


def test_a_host_whose_rank_dies_before_the_loop_restarts_with_one_whose_rank_is_in_it(network, tmp_path):
    job = RecoveringJob(network, tmp_path, "static", "--max-restarts=1")
    job.plant("start", 1, "hold-and-kill")
    first, _ = job.start()
    job.await_text(first, "begins at 0")
    job.release("start")
    job.await_same_bits()


@pytest.mark.parametrize(
    ("rendezvous", "rank", "action", "restarts", "reason"),
    [
        ("c10d", 1, "kill", 1, "no restarts are left"),
        ("static", 0, "raise", 5, "the same error twice in step 4 is a bug"),
    ],
    ids=["restarts run out", "a bug"],
)
def test_all_hosts_end_if_no_restart_can_help(network, tmp_path, rendezvous, rank, action, restarts, reason):
    job = RecoveringJob(network, tmp_path, rendezvous, f"--max-restarts={restarts}")
    job.plant(4, rank, action, action)
    launchers = job.start()
    job.await_end(1)
    for launcher in launchers:
        assert reason in launcher.output, str(job)
        assert len(launcher.starts) == len(launcher.faults) == 2, str(job)


def test_sigterm_to_all_launchers_saves_a_whole_snapshot(network, tmp_path):
    job = RecoveringJob(network, tmp_path, "c10d", "--max-restarts=1", "--snapshot-dir=saved")
    job.hold_at(5)
    launchers = job.start()
    job.await_hold(5)
    for launcher in launchers:
        launcher.process.terminate()
    job.await_end(143)
    assert list(tmp_path.glob("saved/step-[45]-*/manifest.json")), str(job)


def test_a_firewall_before_the_mirror_costs_one_warning(network, tmp_path):
    # Monitors take their ports from the low end, and mirrors from the high end.
    job = RecoveringJob(
        network, tmp_path, "static", "--max-restarts=1", env={"HANGLESS_PORTS": "29600-29619"}
    )
    job.hosts[1].block("29610-29619")
    job.plant(6, 1, "kill")
    first, second = job.start()
    job.await_same_bits()
    assert first.output.count("cannot be mirrored from node1") == 1, str(job)
    assert "mirror" not in second.output, str(job)
    assert first.starts in ([(0, 0), (0, 5)], [(0, 0), (0, 6)]), str(job)


def test_hosts_that_find_different_snapshots_on_disk_refuse_to_go_on(network, tmp_path):
    job = RecoveringJob(network, tmp_path, "static", "--max-restarts=1")
    job.hold_at(5)
    launchers = [
        job.launch(host, index, HANGLESS_SNAPSHOT_DIR="first") for index, host in enumerate(job.hosts)
    ]
    job.await_hold(5)
    for launcher in launchers:
        launcher.process.terminate()
    job.await_end(143)
    job.launchers = []
    for index, folder in enumerate(["first", "second"]):
        job.launch(job.hosts[index], index, HANGLESS_SNAPSHOT_DIR=folder)
    job.await_end(1)
    for launcher in job.launchers:
        assert re.search(r"different snapshots in snapshot_dir: step-\S+ and none", launcher.output), str(job)


def test_a_job_that_is_suspended_and_resumed_does_not_restart(network, tmp_path):
    job = RecoveringJob(
        network, tmp_path, "static", "--max-restarts=1", env={"HANGLESS_UNREACHABLE_AFTER": "8"}
    )
    job.plant(5, 1, "hold")
    launchers = job.start()
    job.await_text(launchers[1], "holds at 5")
    for host in reversed(job.hosts):
        host.send_signals(signal.SIGSTOP)
    time.sleep(12)  # Longer than a host may be silent, and a call may then wait.
    for host in job.hosts:
        host.send_signals(signal.SIGCONT)
        time.sleep(0.3)  # The first host looks at the other before that has moved again.
    job.release(5)
    job.await_same_bits()
    assert [len(launcher.starts) for launcher in launchers] == [1, 1], str(job)


def test_a_host_that_finishes_long_after_the_other_has_left_ends_at_once(network, tmp_path):
    job = RecoveringJob(network, tmp_path, "static")
    job.plant("end", 0, "hold")
    job.launch(job.hosts[0], 0)
    early = job.launch(
        job.hosts[1], 1, prelude="import hangless.cli.run._recovery as it; it._FINISH_TIMEOUT = 0"
    )
    job.until(lambda: early.process.poll() is not None)
    job.release("end")
    job.await_same_bits()
