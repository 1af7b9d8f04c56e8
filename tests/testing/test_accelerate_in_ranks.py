"""A real `Accelerator` in the ranks of a test. It is skipped where accelerate is not installed."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error:OMP_NUM_THREADS")
def test_an_accelerator_sees_all_ranks():
    from accelerate import Accelerator

    accelerator = Accelerator()
    rank = dist.get_rank()
    assert accelerator.num_processes == 2
    assert accelerator.process_index == accelerator.local_process_index == rank
    assert accelerator.gather(torch.tensor([rank], device=accelerator.device)).tolist() == [0, 1]
