"""Jobs that end well, fail or are stopped, in each way of starting them."""

import time
from datetime import datetime

import pytest
from doc_blocks import covers
from slurm_cluster import KILL_WAIT
from slurm_jobs import LAUNCHERS, PAGE, STYLES, TASKS, edited, submit, without_snapshots
from waiting import until

# A wait that has been warned of is then long enough to count as a hang.
WARNS_SOON = {"HANGLESS_WARN_AFTER": 3}


def training(jobs):
    for job in jobs:
        job.await_training()
    return jobs


def hanging(jobs, rank):
    for job in training(jobs):
        job.order(rank, "hang")
    for job in jobs:
        job.await_hang()
    return jobs


def test_slurm_kills_a_process_that_has_left_its_session_with_the_last_task(cluster):
    """The other tests would show little on a cluster that lets a monitor live on."""
    cluster.run("srun", "--nodelist=node2", "sh", "-c", "setsid sleep 600 & sleep 0.2")
    until(lambda: "sleep 600" not in cluster.machines["node2"].commands())


@covers(PAGE, "hangless run", "python train.py")
def test_a_clean_job_frees_its_nodes_at_once_and_leaves_only_its_snapshot(cluster, blocks):
    jobs = submit(cluster, STYLES, ranks_per_node=2, OMP_NUM_THREADS=1)  # Or torchrun prints a notice.
    scripts = [(job.folder / "job.sh").read_text() for job in jobs]
    assert all(block.text in scripts for block in blocks)
    for job in training(jobs):
        assert sum("monitor._start" in command for command in job.commands()) == 2
        job.hurry()
    for job in jobs:
        assert job.await_end() == "COMPLETED", str(job)
        finished_at = max(path.stat().st_mtime for path in job.folder.glob("weights-*"))
        assert datetime.fromisoformat(job.field("EndTime")).timestamp() - finished_at < KILL_WAIT
        assert all("snapshot of step 400 is saved" in line for line in job.output.splitlines()), str(job)
        assert (list(job.folder.glob("hangless/*")), job.hook.runs) == ([], [])
    for node in cluster.machines.values():
        assert not list(node.path("/tmp").glob("hangless*/*")) and not list(node.path("/dev/shm").iterdir())


@pytest.mark.parametrize("option", ["--kill-on-bad-exit", ""])
@pytest.mark.parametrize(
    ("styles", "ranks_per_node", "rank"),
    [(STYLES, 1, 0), (TASKS, 1, 1), (TASKS, 2, 3)],
    ids=["rank 0", "a node's only task", "one of a node's tasks"],
)
def test_a_killed_rank_is_named(cluster, styles, ranks_per_node, rank, option):
    def change(script):  # So that SIGTERM meets ranks both with and without a handler.
        return edited(without_snapshots(script) if rank else script, "--kill-on-bad-exit", option)

    jobs = training(submit(cluster, styles, ranks_per_node, change))
    for job in jobs:
        job.order(rank, "die")
    for job in jobs:
        assert job.await_end() == "FAILED", str(job)
        job.assert_verdict("died", rank)


@covers(PAGE, "hangless explain")
def test_an_exception_is_found_in_the_output_file(cluster, blocks):
    jobs = training(submit(cluster, STYLES))
    for job in jobs:
        job.order(1, "a bad batch")
    for job in jobs:
        assert job.await_end() == "FAILED", str(job)
        job.assert_verdict("raised", 1, "code")
        shown = job.run("bash", "-c", edited(blocks[0].text, "4711", job.id), check=False).stdout
        assert shown.startswith("likely: rank 1 raised RuntimeError: a bad batch"), shown


def test_a_killed_launcher_has_not_lost_its_host(cluster):
    jobs = training(submit(cluster, LAUNCHERS))
    for job in jobs:
        job.order(1, "kill the launcher")
    for job in jobs:
        assert job.await_end() == "FAILED", str(job)
        job.assert_verdict("died", 1)


def test_scancel_blames_nobody_in_a_job_that_is_moving(cluster):
    jobs = submit(cluster, STYLES) + submit(cluster, TASKS, 2, without_snapshots, "plain")
    for job in training(jobs):
        job.run("scancel", job.id)
        cancelled_at = time.monotonic()
        assert job.await_end() == "CANCELLED"
        assert time.monotonic() - cancelled_at < KILL_WAIT, str(job)
        job.assert_stopped("Slurm cancelled the job", None)


def test_a_node_that_ends_first_is_not_blamed_by_one_that_outlives_sigterm(cluster):
    jobs = submit(cluster, TASKS, change=without_snapshots, name="first")
    jobs += submit(cluster, TASKS, change=without_snapshots, name="second")
    for job, rank in zip(training(jobs), (0, 0, 1, 1), strict=True):
        job.order(rank, "outlive SIGTERM")
        begun = len(job.steps(rank))
        job.until(lambda job=job, rank=rank, begun=begun: len(job.steps(rank)) > begun + 1)
        job.run("scancel", job.id)
    for job in jobs:
        assert job.await_end() == "CANCELLED"
        job.assert_stopped("Slurm cancelled the job", None)


def test_scancel_gives_a_hung_job_its_verdict(cluster):
    jobs = submit(cluster, STYLES, **WARNS_SOON)
    jobs += submit(cluster, TASKS, change=without_snapshots, name="plain", **WARNS_SOON)
    for job in hanging(jobs, 1):
        job.run("scancel", job.id)
    for job in jobs:
        assert job.await_end() == "CANCELLED"
        assert " in hang" in job.assert_verdict("absent", 1)["message"]


def test_the_variables_also_serve_a_job_under_torchrun(cluster):
    def change(script):
        return edited(without_snapshots(script), "hangless run", "torchrun")

    killed, hung = (
        submit(cluster, LAUNCHERS[:1], 1, change, name, HANGLESS_WATCH=1, **WARNS_SOON)[0]
        for name in ("killed", "hung")
    )
    hanging([hung], 1)
    hung.run("scancel", hung.id)
    killed.await_training()
    killed.order(1, "die")
    assert (killed.await_end(), hung.await_end()) == ("FAILED", "CANCELLED")
    killed.assert_verdict("died", 1)
    hung.assert_verdict("absent", 1)


def test_the_time_limit_tells_a_hung_job_from_one_that_is_moving(cluster):
    moving = submit(cluster, STYLES, name="moving")
    hung = hanging(submit(cluster, STYLES, change=without_snapshots, name="hung", **WARNS_SOON), 0)
    for job in training(moving) + hung:
        job.run(
            "scontrol", "update", f"JobId={job.id}", "EndTime=now+3"
        )  # It refuses a time that has passed.
    assert [job.await_end() for job in moving + hung] == ["TIMEOUT"] * 8
    for job in moving:
        job.assert_stopped("at its time limit", "setup")
        assert list(job.folder.glob("snapshots-*/step-*/manifest.json")), str(job)
    for job in hung:
        assert " in hang" in job.assert_verdict("absent", 0)["message"]


def test_a_requeued_job_goes_on_from_its_snapshot_to_the_same_weights(cluster):
    [undisturbed] = submit(cluster, TASKS[:1], name="undisturbed")
    undisturbed.hurry()
    jobs = training(submit(cluster, STYLES))
    for job in jobs:
        job.run("scontrol", "requeue", job.id)
    for job in jobs:
        job.until(lambda job=job: job.field("JobState") == "PENDING")
        job.assert_stopped("to requeue it", "setup")
        job.hurry()
        job.run("scontrol", "update", f"JobId={job.id}", "StartTime=now")  # Slurm would wait two minutes.
    assert undisturbed.await_end() == "COMPLETED", str(undisturbed)
    for job in jobs:
        assert (job.await_end(), job.field("Restarts")) == ("COMPLETED", "1"), str(job)
        assert job.steps(0).count(0) == 1, "it began again"
        assert job.weights() == undisturbed.weights()
        assert job.events() == []
