"""The scenarios that tests/group/cuda runs on the double, here on real NCCL with all ranks on one GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, warm_up
from test_calls_on_streams import *  # noqa: F403
from test_cuda_contract import *  # noqa: F403
from test_faults_on_streams import *  # noqa: F403
from test_gpu_faults_on_streams import *  # noqa: F403
from test_graphs_on_streams import *  # noqa: F403
from test_groups_on_streams import *  # noqa: F403
from test_nccl_contract import *  # noqa: F403
from test_order_on_streams import *  # noqa: F403
from test_threads_on_streams import *  # noqa: F403
from test_torch_features_on_streams import *  # noqa: F403

pytestmark = pytest.mark.gpu


def shards(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    alone, batch = torch.nn.Linear(8, 8).to(GPU), torch.randn(2, 4, 8).to(GPU)
    sharded = fully_shard(
        copy.deepcopy(alone), mesh=init_device_mesh("cuda", (1, 2), mesh_dim_names=("a", "b"))["b"]
    )
    alone(batch).square().mean().backward()
    sharded(batch[rank]).square().mean().backward()
    torch.testing.assert_close(sharded.weight.grad.full_tensor(), alone.weight.grad)


def test_fsdp2_on_a_mesh_gives_the_gradients_of_one_process(gpus):
    gpus.succeed(shards, 2, init={"device_id": GPU})


def configured(rank, size, init_method):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 2
    theirs = {"pg_options": options, "device_id": GPU}
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=size, **theirs)
    backend = dist.group.WORLD._get_backend(GPU)
    assert backend._comm_ptr() and backend.options.is_high_priority_stream
    child = dist.split_group(split_ranks=[[1, 0]])
    assert child._get_backend(GPU).options.config.max_ctas == 2
    if hasattr(backend, "comm_split_count"):
        assert backend.comm_split_count() == 1
    warm_up(child)
    dist.destroy_process_group()


def test_options_and_splits_reach_nccl(gpus):
    gpus.succeed(configured, 2, init=None)
