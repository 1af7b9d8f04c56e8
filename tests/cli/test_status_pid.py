"""`hangless status --pid` on real jobs of stock Gloo."""

import contextlib
import os
import signal
import sys

import pytest
from command_line import invoke, invoke_json
from ptrace import needs_ptrace
from unwatched import TORCHRUN, Unwatched, asleep
from waiting import until

from hangless.cli.status.outside import _look

pytestmark = [needs_ptrace, pytest.mark.timeout(100)]

# Starting torch takes seconds, so one job goes through all faults. A rank that is held reads from a pipe.
TRAIN = """\
import os, time
from pathlib import Path
import torch, torch.distributed as dist

def enter(phase):
    Path(f"{phase}.{rank}").write_text(str(os.getpid()))

def hold(phase):
    os.read(os.open(phase, os.O_RDWR), 1)

dist.init_process_group("gloo")
rank = dist.get_rank()
batches = iter(torch.utils.data.DataLoader(range(8), num_workers=1))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

enter("healthy")
done = torch.zeros(1)
while not done:
    time.sleep(0.3 if rank == 1 else 0)
    done += Path("healthy").exists()
    dist.all_reduce(done)

loss = model(torch.ones(2)).sum()
enter("backward")
if rank == 1:
    hold("backward")
loss.backward()

work = dist.all_reduce(done, async_op=True) if rank != 2 else None
enter("async")
if rank == 2:
    hold("async")
    work = dist.all_reduce(done, async_op=True)
work.wait()

enter("cycle")
dist.recv(done, (rank + 1) % 3)
"""
SPAWN = """\
import os, sys, time
from pathlib import Path
import torch.distributed as dist, torch.multiprocessing as mp

def train(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=2 - rank, world_size=3)
    dist.barrier()
    Path(f"stuck.{rank}").write_text(str(os.getpid()))
    if rank == 0:
        time.sleep(600)
    dist.barrier()

if __name__ == "__main__":
    manager = mp.get_context("fork").Manager()
    mp.start_processes(train, nprocs=3, start_method=sys.argv[1])
"""
# As under Lightning, the process that the user starts is rank 0, and starts the other.
SELF_STARTING = """\
import os, subprocess, sys, time
from pathlib import Path

rank = int(os.getenv("LOCAL_RANK", "0"))
if rank == 0:
    subprocess.Popen([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1", "WORLD_SIZE": "2"})
import torch.distributed as dist
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
dist.barrier()
Path(f"stuck.{rank}").write_text(str(os.getpid()))
if rank == 0:
    time.sleep(600)
dist.barrier()
"""


def summary(status):
    return status["finding"], status["apart"], status["certainty"]


def states(status):
    return [(rank["state"], rank["call"]) for rank in status["ranks"]]


@contextlib.contextmanager
def short_looks():
    """For a job that is known to be stuck."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_look, "_SHORT_LOOK", 0)
        patch.setattr(_look, "_LONG_LOOK", 0)
        patch.setattr(_look, "_PAUSE", 0)
        yield


def check_healthy(job):
    """Rank 1 is slow, so nearly every sample shows it asleep and the others in one call."""
    ranks = job.ranks("healthy", 3)
    status = invoke_json("status", "--pid", job.pid, status=0)
    assert summary(status) == ("moving", [], "likely")
    assert [(each["rank"], each["pid"]) for each in status["ranks"]] == list(enumerate(p.pid for p in ranks))
    assert (status["world_size"], status["numbered_by"], status["missing_evidence"]) == (3, "RANK", [])


def check_backward(job):
    ranks = job.stuck("backward", 3)
    [worker] = ranks[0].children()
    for pid in (job.pid, ranks[0].ppid(), ranks[2].pid, worker.pid):
        status = invoke_json("status", "--pid", pid, status=1)
        assert summary(status) == ("outside", [1], "likely")
        assert states(status) == [("waiting", "backward"), ("still", None), ("waiting", "backward")]
    assert [status["ranks"][1][key] for key in ("line", "function")] == [9, "hold"]
    assert {branch["thread"] for branch in status["stacks"]} == {"Main thread"}
    shown = invoke("status", "--pid", job.pid, "--stacks").stdout
    assert "rank 1 stands apart at [b]train.py:9 in hold, while ranks 0, 2 wait in backward" in shown
    assert "Worker processes" in shown


def check_cycle(job):
    ranks = job.stuck("cycle", 3)
    status = invoke_json("status", "--pid", job.pid, status=0)
    assert summary(status) == ("same", [], "unknown")
    assert states(status) == [("waiting", "recv")] * 3
    ranks[1].send_signal(signal.SIGSTOP)
    until(lambda: ranks[1].status() == "stopped")
    asleep(ranks)
    assert summary(invoke_json("status", "--pid", job.pid, status=1)) == ("stopped", [1], "likely")
    assert ranks[1].status() == "stopped"


def test_a_job_under_torchrun_goes_from_healthy_through_faults(tmp_path):
    (tmp_path / "[b]train.py").write_text(TRAIN)
    (tmp_path / "wrapper.sh").write_text(f"'{sys.executable}' '[b]train.py'\nexit $?\n")
    for phase in ("backward", "async"):
        os.mkfifo(tmp_path / phase)
    command = [*TORCHRUN, "--nproc-per-node=3", "--no-python", "sh", "wrapper.sh"]
    # Torchrun has rank variables of its own when Slurm starts it.
    with Unwatched(command, tmp_path, SLURM_PROCID="0", SLURM_NTASKS="1") as job:
        check_healthy(job)
        (tmp_path / "healthy").touch()
        with short_looks():
            check_backward(job)
            (tmp_path / "backward").write_text("x")
            job.stuck("async", 3)
            status = invoke_json("status", "--pid", job.pid, status=1)
            assert summary(status) == ("outside", [2], "likely")
            assert states(status) == [("waiting", "Work.wait"), ("waiting", "Work.wait"), ("still", None)]
            (tmp_path / "async").write_text("x")
            check_cycle(job)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_spawned_processes_are_not_called_ranks(tmp_path, method):
    (tmp_path / "train.py").write_text(SPAWN)
    with Unwatched([sys.executable, "train.py", method], tmp_path, SLURM_PROCID="0") as job, short_looks():
        ranks = job.stuck("stuck", 3)
        for pid in (job.pid, ranks[1].pid):
            status = invoke_json("status", "--pid", pid, status=1)
            assert summary(status) == ("outside", [0], "possible")
            assert [(each["rank"], each["pid"]) for each in status["ranks"]] == [(None, p.pid) for p in ranks]
            assert (status["numbered_by"], status["world_size"]) == ("start order", None)
        shown = invoke("status", "--pid", job.pid).stdout
    assert "process #0 stands apart at train.py:10 in train, while processes #1-2 wait in barrier" in shown
    assert "numbered in the order of their start" in shown
    assert "rank 0" not in shown and "ranks 1" not in shown


def test_a_rank_that_starts_the_others_is_counted(tmp_path):
    (tmp_path / "train.py").write_text(SELF_STARTING)
    with Unwatched([sys.executable, "train.py"], tmp_path) as job, short_looks():
        for rank in job.stuck("stuck", 2):
            status = invoke_json("status", "--pid", rank.pid, status=1)
            assert summary(status) == ("outside", [0], "likely")
            assert status["message"].startswith("likely: local rank 0 stands apart at train.py:12")
