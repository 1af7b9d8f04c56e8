"""The manual's ways to keep jobs off a bad node: the hook that drains it, and `sbatch --exclude`."""

import re

import pytest
from doc_blocks import covers, find
from published import ECC_ERROR
from slurm_jobs import LAUNCHERS, PAGE, TASKS, edited, submit


def submit_with_drain(cluster, style, name, change=lambda script: script, **variables):
    def with_hook(script):
        return edited(change(script), "srun ", f"{find(PAGE, 'HANGLESS_ON_VERDICT').text}srun ")

    [job] = submit(cluster, [style], change=with_hook, name=name, **variables)
    (job.folder / "drain.py").write_text(find(PAGE, "State=DRAIN").text)
    return job


def fail(job, what):
    """Has rank 1, on the second node, fail. Returns where the verdict points."""
    job.await_training()
    job.order(1, what)
    assert job.await_end() == "FAILED", str(job)
    [event] = job.events("verdict")
    assert job.events("warning") == [], str(job)
    return event["points_to"]


def submit_again(job):
    """Submits a job with the manual's command line, in the folder of this one. Returns how sbatch ended."""
    (job.folder / "job.sh").write_text("#!/bin/sh\n#SBATCH --hold\ntrue\n")
    return job.run("bash", "-c", find(PAGE, "sbatch --exclude").text, check=False)


def excluded_after(job):
    submitted = submit_again(job)
    assert (submitted.returncode, submitted.stderr) == (0, "")
    shown = job.run("scontrol", "show", "job", submitted.stdout.split()[-1]).stdout
    return re.search(r"ExcNodeList=(\S*)", shown)[1].replace("(null)", "")


@covers(PAGE, "State=DRAIN", "HANGLESS_ON_VERDICT", "sbatch --exclude")
@pytest.mark.parametrize("style", [TASKS[1], LAUNCHERS[0]], ids=str)
def test_only_a_fault_of_the_hardware_keeps_jobs_off_a_node(cluster, blocks, style):
    bug, killed, broken = (submit_with_drain(cluster, style, name) for name in ("bug", "killed", "broken"))
    assert blocks[1].text in (broken.folder / "job.sh").read_text()
    assert (fail(bug, "a bad batch"), fail(killed, "die")) == ("code", None)
    assert (cluster.drained(), excluded_after(bug), excluded_after(killed)) == ({}, "", "")

    assert fail(broken, ECC_ERROR) == "hardware"
    [(node, reason)] = cluster.drained().items()
    assert node == "node2" and reason.startswith(f"job {broken.id}: rank 1 had a CUDA error: uncorrectable")
    assert excluded_after(broken) == "node2"


def test_a_node_that_is_cut_off_is_drained_and_slurms_lines_name_it(cluster):
    job = submit_with_drain(cluster, TASKS[0], "job", HANGLESS_UNREACHABLE_AFTER=3)
    job.await_training()
    cluster.network.cut(cluster.machines["node2"].host)
    job.until(cluster.drained)
    [(node, reason)] = cluster.drained().items()
    assert node == "node2" and "rank 1 on node2 cannot be reached" in reason

    cluster.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=it does not respond")
    job.until(lambda: "Node failure on node2" in job.output or "NODE FAILURE" in job.output)
    found = job.explain()
    assert (found["cause"], found["culprits"], found["points_to"]) == ("unreachable", [1], "hardware"), str(
        job
    )


@pytest.mark.parametrize("cluster", [("node1.example.org", "node2.example.org")], indirect=True)
def test_a_host_name_may_have_a_domain(cluster):
    job = submit_with_drain(cluster, TASKS[0], "job")
    assert fail(job, ECC_ERROR) == "hardware"
    assert job.events("verdict")[0]["hosts"] == ["node2.example.org"]
    assert (list(cluster.drained()), excluded_after(job)) == (["node2"], "node2")


@covers(PAGE, "HANGLESS_HOST_ID")
@pytest.mark.parametrize("cluster", [("rack-a", "rack-b")], indirect=True)
def test_sbatch_needs_the_name_of_the_node_and_not_of_its_host(cluster, blocks):
    def with_names(script):
        start = "srun --kill-on-bad-exit"
        return edited(script, start, f'{blocks[0].text}{start} "${{named[@]}}"')

    plain = submit_with_drain(cluster, TASKS[0], "plain")
    named = [submit_with_drain(cluster, style, "named", with_names) for style in (TASKS[0], LAUNCHERS[0])]
    for job in named:
        job.await_training()
    assert fail(plain, ECC_ERROR) == "hardware"
    assert list(cluster.drained()) == ["node2"]
    assert "Invalid node name specified" in submit_again(plain).stderr
    for job in named:
        assert fail(job, ECC_ERROR) == "hardware"
        assert excluded_after(job) == "node2"
