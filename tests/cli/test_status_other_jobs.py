"""Side groups and the helpers of `async_save` are jobs of their own, and say whose they are."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from command_line import invoke, invoke_json
from jobs import LONG, all_reduce
from two_jobs import both_jobs
from waiting import until


def saves_twice(rank, size, init_method, folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    def save(name):
        kind = AsyncCheckpointerType.PROCESS
        state = {"weights": torch.ones(2)}
        return checkpoint.async_save(
            state, checkpoint_id=folder / name, async_checkpointer_type=kind
        ).result()

    os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": str(rank)}
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=size)
    save("first")
    name = dist.group.WORLD._factory.job.context.info.name
    [helpers] = [job for job in invoke_json("status", status=0)["jobs"] if name in job["role"]]
    dist.barrier()
    if rank == 1:
        [helper] = [child for child in psutil.Process().children() if child.pid == helpers["pids"]["1"]]
        helper.send_signal(signal.SIGKILL)
        return dist.barrier()
    with pytest.raises(BaseException, match="died") as failure:
        save("second")
    dist.barrier()
    return name, helpers["role"], str(failure.value)


def test_the_helpers_are_named_after_the_ranks_that_they_save_for(jobs, tmp_path):
    [outcome] = jobs.run(saves_twice, 2, tmp_path, timeout=None, takeover="gloo", ranks=[0])
    assert outcome.exit_code == 0, outcome.traceback
    name, role, message = outcome.value
    assert role == f"async_save's helpers for job {name}"
    assert f"rank 1 (async_save's helper for rank 1 of job {name}" in message
    assert "<string>" not in message


def waits_for_the_trainer(process, side):
    return time.sleep(LONG) if process < 2 else all_reduce(side)


def test_status_names_the_side_group_and_shows_who_waits_in_it(jobs):
    ranks = jobs.start(both_jobs, 4, waits_for_the_trainer, timeout=None)
    until(lambda: "Ranks 0-1 are waiting in side group" in invoke("status", ranks.pids[2]).stdout)
    listed = [job for job in invoke_json("status", status=0)["jobs"] if ranks.pids[2] in job["pids"].values()]
    assert sorted(job["role"] for job in listed) == ["", 'side group "weights"']
    [side] = [job["job"] for job in listed if job["role"]]
    assert "ranks 1-2: ranks 0-1 of job " in invoke("status", side).stdout
