"""The sample of `hangless status --pid` is what the command prints for a real job."""

import re

import pytest
from command_line import invoke
from doc_blocks import covers, shape
from ptrace import needs_ptrace
from unwatched import TORCHRUN, Unwatched

TRAIN = """\
import os, pathlib, time
import torch.distributed as dist

def next_batch():
    if dist.get_rank() == 1:
        time.sleep(600)

dist.init_process_group("gloo")
dist.barrier()
pathlib.Path(f"stuck.{dist.get_rank()}").write_text(str(os.getpid()))
next_batch()
dist.barrier()
"""


@needs_ptrace
@pytest.mark.timeout(100)
@covers("docs/how-to/inspect-a-live-job.md", "stands apart")
def test_the_sample_of_status_with_a_pid(block, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    with Unwatched([*TORCHRUN, "--nproc-per-node=3", "train.py"], tmp_path) as job:
        job.stuck("stuck", 3)
        result = invoke("status", "--pid", job.pid)
    assert result.exit_code == 1, result.output
    assert shape(re.sub(r"process \d+", "process 23100", result.stdout)) == shape(block.text)
