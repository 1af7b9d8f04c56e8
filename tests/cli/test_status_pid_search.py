"""How `hangless status --pid` finds and numbers ranks, and when it refuses. The ranks import no torch."""

import os
import shutil
import subprocess
import sys

import pytest
from command_line import LIMIT, invoke, invoke_json
from ptrace import needs_ptrace
from unwatched import Unwatched
from waiting import until

from hangless.cli.status.outside import _look, _sampling

pytestmark = [needs_ptrace, pytest.mark.timeout(60)]

# It waits in the standard library, and has a child that inherits its variables.
RANK = """\
import os, subprocess, sys, threading
child = subprocess.Popen([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE)
with open(f"stuck.{sys.argv[1]}", "w") as file:
    file.write(str(os.getpid()))
if sys.argv[2:]:
    threading.Event().wait()
threading.Event().wait()
"""
NOBODY = 65534
# The interpreter may lie where only root can read, so the command is imported before it gives up its rights.
AS_NOBODY = f"""
import os, hangless.cli._app as app, hangless.cli.status.outside._look, rich.console
app.app(["status", "--pid", "0"], standalone_mode=False)
os.setgid({NOBODY})
os.setuid({NOBODY})
app.main()
"""


@pytest.fixture(autouse=True)
def short_looks(monkeypatch):
    for name in ("_SHORT_LOOK", "_LONG_LOOK", "_PAUSE"):
        monkeypatch.setattr(_look, name, 0)


def start(folder, *lines, python=sys.executable, **env):
    """A shell that runs each line in the background, and never collects it. RUN stands for a rank."""
    (folder / "rank.py").write_text(RANK)
    script = "".join(f"{line.replace('RUN ', f'{python} -S rank.py ')} &\n" for line in lines)
    return Unwatched(["sh", "-c", f"{script}exec sleep 600"], folder, **env)


def refusal(*words):
    result = invoke("status", *words)
    assert result.exit_code == 2 and not result.stdout, result.output
    return result.stderr


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_part_of_a_job_is_numbered_by_its_launchers_variables(tmp_path, rank, size):
    lines = [f"{rank}={n} {size}=8 RUN {n} {'elsewhere' if n == 5 else ''}" for n in (6, 4, 5)]
    with start(tmp_path, *lines, SLURM_PROCID="0", SLURM_NTASKS="1") as job:
        ranks = job.stuck("stuck", 3)
        for pid in (job.pid, ranks[0].pid):
            status = invoke_json("status", "--pid", pid, status=1)
            assert [(each["rank"], each["pid"]) for each in status["ranks"]] == [
                (number, process.pid) for number, process in enumerate(ranks, 4)
            ]
    assert (status["numbered_by"], status["apart"], status["certainty"]) == (rank, [5], "possible")
    assert status["missing_ranks"] == [0, 1, 2, 3, 7]
    assert "Only 3 of 8 ranks were found here" in status["message"]


@pytest.mark.skipif(not os.path.exists("/usr/bin/python3"), reason="there is no second Python")
def test_the_library_of_another_python_is_not_the_users_code(tmp_path):
    with start(tmp_path, "RANK=0 WORLD_SIZE=1 RUN 0", python="/usr/bin/python3") as job:
        job.stuck("stuck", 1)
        [rank] = invoke_json("status", "--pid", job.pid, status=0)["ranks"]
    assert (os.path.basename(rank["file"]), rank["line"]) == ("rank.py", 7)


def test_a_zombie_is_named_with_how_it_ended(tmp_path):
    with start(tmp_path, *(f"RANK={n} WORLD_SIZE=3 RUN {n}" for n in range(3))) as job:
        ranks = job.stuck("stuck", 3)
        until(lambda: job.launcher.name() == "sleep")
        ranks[1].kill()
        until(lambda: ranks[1].status() == "zombie")
        status = invoke_json("status", "--pid", job.pid, status=1)
        assert status["message"].startswith("likely: rank 1 has ended (killed by SIGKILL)")
        assert "has ended; give the pid" in refusal("--pid", ranks[1].pid)


@pytest.mark.parametrize(
    ("last", "what"), [("", "has ended"), ("RANK=5 LOCAL_RANK=1 sleep 600", "has no Python process")]
)
def test_a_rank_that_should_be_on_this_host_is_missed(tmp_path, last, what):
    lines = filter(None, ["RANK=4 LOCAL_RANK=0 RUN 4", "RANK=6 LOCAL_RANK=2 RUN 6", last])
    variables = "export TORCHELASTIC_RUN_ID=a WORLD_SIZE=9 LOCAL_WORLD_SIZE=3"
    with start(tmp_path, *(f"({variables}; exec env {line})" for line in lines)) as job:
        job.stuck("stuck", 2)
        until(lambda: not last or "sleep" in [child.name() for child in job.launcher.children()])
        status = invoke_json("status", "--pid", job.pid, status=1)
    assert status["message"].startswith(f"possible: rank 5 {what}")
    assert status["missing_ranks"] == [0, 1, 2, 3, 7, 8]


def test_a_rank_that_ends_during_the_look_is_not_blamed(tmp_path, monkeypatch):
    with start(tmp_path, *(f"RANK={n} WORLD_SIZE=2 RUN {n}" for n in range(2))) as job:
        ranks = job.stuck("stuck", 2)
        until(lambda: job.launcher.name() == "sleep")
        sample = _sampling.Sampler.sample

        def sample_and_kill(sampler):
            sample(sampler)
            ranks[1].kill()
            until(lambda: ranks[1].status() == "zombie")

        monkeypatch.setattr(_sampling.Sampler, "sample", sample_and_kill)
        status = invoke_json("status", "--pid", job.pid, status=0)
    assert "look again" in status["message"]
    assert [rank["state"] for rank in status["ranks"]] == ["still", "ended"]


def test_two_jobs_beneath_one_shell_are_kept_apart(tmp_path):
    with start(
        tmp_path, *(f"RANK={n % 2} WORLD_SIZE=2 MASTER_PORT={n // 2} RUN {n}" for n in range(4))
    ) as job:
        ranks = job.stuck("stuck", 4)
        assert "several jobs run beneath" in refusal("--pid", job.pid)
        status = invoke_json("status", "--pid", ranks[3].pid, status=0)
        assert [rank["pid"] for rank in status["ranks"]] == [ranks[2].pid, ranks[3].pid]


def test_the_tasks_of_srun_are_found_beneath_slurms_daemon(tmp_path):
    for name, program in (("srun", "sleep"), ("slurmstepd", "sh")):
        (tmp_path / name).symlink_to(shutil.which(program))
    (tmp_path / "rank.py").write_text(RANK)
    slurm_job = {"SLURM_JOB_ID": f"test-{os.getpid()}"}
    tasks = "".join(f"SLURM_PROCID={n} SLURM_NTASKS=2 {sys.executable} -S rank.py {n} & " for n in range(2))
    with (
        Unwatched([tmp_path / "slurmstepd", "-c", f"{tasks} wait"], tmp_path, **slurm_job) as daemon,
        Unwatched([tmp_path / "srun", "600"], tmp_path, SLURM_PROCID="0", **slurm_job) as srun,
    ):
        ranks = daemon.stuck("stuck", 2)
        status = invoke_json("status", "--pid", srun.pid, status=0)
    assert [rank["pid"] for rank in status["ranks"]] == [rank.pid for rank in ranks]


def test_what_cannot_be_done_is_refused(tmp_path, monkeypatch):
    assert "either JOB or --pid" in refusal("name", "--pid", 99999999)
    assert "--watch" in refusal("--pid", 99999999, "--watch")
    assert "there is no process 99999999" in refusal("--pid", 99999999, "--json")
    with start(tmp_path, "RUN 0") as job:
        job.stuck("stuck", 1)
        assert "found no Python ranks" in refusal("--pid", job.pid)
        assert f"try 'status --pid {job.pid}'" in refusal(job.pid)
        monkeypatch.setattr(_look, "find_py_spy", lambda: None)
        assert "hangless[stacks]" in refusal("--pid", job.pid)


def test_a_py_spy_that_fails_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(_look, "find_py_spy", lambda: shutil.which("false"))
    with start(tmp_path, "RANK=0 RUN 0") as job:
        [rank] = job.stuck("stuck", 1)
        assert f"py-spy dump --nonblocking --pid {rank.pid}" in refusal("--pid", job.pid)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_told_what_is_needed(tmp_path):
    with start(tmp_path, "RANK=0 RUN 0") as job:
        job.stuck("stuck", 1)
        command = [sys.executable, "-c", AS_NOBODY, "status", "--pid", str(job.pid)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    assert result.returncode == 2, result.stderr
    for needed in ("no permission", "the job's user, or root", "kernel.yama.ptrace_scope", "CAP_SYS_PTRACE"):
        assert needed in result.stderr
