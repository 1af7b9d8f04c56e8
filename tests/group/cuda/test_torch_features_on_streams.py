"""The parts of torch that split a group, or ask for its backend. These scenarios also run on a real GPU."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, is_double, on_gpu, warm_up
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import hangless

TIMEOUT = timedelta(seconds=77)
MIXED = "cpu:gloo,cuda:nccl"
TAKEOVER = {"HANGLESS_TAKEOVER": "gloo,nccl"}
on_each_backend = pytest.mark.parametrize("backend", ["hangless", "nccl", MIXED])


def _complete_the_double():
    if is_double():
        torch.cuda.is_available = torch.cuda.is_initialized = torch.accelerator.is_available = lambda: True
        torch.accelerator.set_device_index = lambda index: None
        # A build without NCCL has none.
        dist.distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)


def _with_a_device(rank, size, init_method, scenario, backend):
    _complete_the_double()
    dist.init_process_group(
        backend, init_method=init_method, rank=rank, world_size=size, device_id=GPU, timeout=TIMEOUT
    )
    scenario(rank, backend)
    dist.barrier()
    dist.destroy_process_group()


def succeed(gpus, scenario, size, backend):
    env = {} if backend == "hangless" else TAKEOVER
    gpus.succeed(_with_a_device, size, scenario, backend, init=None, env=env)


def members_of(group):
    """The global ranks in the group's order, as a call on the GPU finds them."""
    ranks = on_gpu([0] * group.size())
    ranks[group.rank()] = dist.get_rank()
    dist.all_reduce(ranks, group=group)
    assert ranks.tolist() == dist.get_process_group_ranks(group)
    return ranks.tolist()


def nccl_of(group):
    return group._group.cuda.communicator.nccl.backend


def makes_meshes(rank, backend):
    options = dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = True
    options._timeout = timedelta(seconds=55)
    override = {"tp": (dist.group.WORLD.name(), options)}
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"), backend_override=override)
    dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
    assert (members_of(dp), members_of(tp)) == ([rank % 2, rank % 2 + 2], [rank & 2, (rank & 2) + 1])
    assert (dp.group_desc, tp.group_desc) == ("mesh_dp", "mesh_tp")
    assert [nccl_of(group).options.is_high_priority_stream for group in (dp, tp)] == [False, True]
    assert hangless.get_options(tp).timeout.seconds == 55
    assert hangless.get_options(dp).timeout >= timedelta(minutes=10)  # Torch's default, as on stock.
    for group in (dp, tp):
        assert (dist.get_backend(group), group.bound_device_id) == (backend, GPU)
        assert not is_double() or nccl_of(group).was_split_off
        # Symmetric memory looks NCCL's communicator up by this name.
        assert nccl_of(group).options.group_name == group.group_name

    flat = mesh._flatten("all")
    assert members_of(flat.get_group()) == [0, 1, 2, 3]
    cube = flat._unflatten(0, (2, 1, 2), ("outer", "alone", "inner"))
    assert members_of(cube.get_group("alone")) == [rank]
    assert members_of(cube.get_group("inner")) == members_of(tp)
    part = DeviceMesh("cuda", [[1], [3]])
    assert part.get_coordinate() is None if rank % 2 == 0 else members_of(part.get_group(0)) == [1, 3]


@pytest.mark.integration
@on_each_backend
def test_a_mesh_of_several_dimensions_splits_a_group_that_has_a_device(gpus, backend):
    succeed(gpus, makes_meshes, 4, backend)


def leaves_a_rank_out(rank, backend):
    pair = dist.new_group([0, 2])
    if rank != 1:
        assert members_of(pair) == [0, 2]
    assert dist.group.WORLD._get_backend(GPU).supports_splitting
    assert members_of(dist.split_group(split_ranks=[[0, 1, 2]])) == [0, 1, 2]


@pytest.mark.integration
def test_new_group_does_not_split_nccl_behind_our_back(gpus):
    """Torch would have only the rank that is left out begin a split, which would never end."""
    succeed(gpus, leaves_a_rank_out, 3, "nccl")


def splits_in_another_order(rank, backend):
    order = members_of(dist.split_group(split_ranks=[[1, 0]]))
    is_sorted_by_torch = backend == "nccl" and torch.__version__ < "2.14"
    assert order == ([0, 1] if is_sorted_by_torch else [1, 0])


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["nccl", "hangless"])
def test_only_a_takeover_sorts_the_ranks_of_a_split_where_torch_does(gpus, backend):
    succeed(gpus, splits_in_another_order, 2, backend)


def splits_by_backend(rank, backend):
    both = dist.split_group(split_ranks=[[0, 1]], backend=MIXED)
    assert dist.get_backend(both) == dist.get_backend_config(both) == MIXED
    warm_up(both)
    dist.all_reduce(torch.zeros(1), group=both)
    on_gpus = dist.split_group(split_ranks=[[0, 1]], backend="cuda:nccl")
    assert dist.get_backend(on_gpus) == dist.get_backend_config(on_gpus) == "cuda:nccl"
    assert [device.type for device in on_gpus._device_types] == ["cuda"]
    warm_up(on_gpus)
    for other in ("cuda:gloo", "xpu:nccl", "mpi"):
        with pytest.raises(ValueError, match=f"backend is '{other}', but the parent's is '{MIXED}'"):
            dist.split_group(split_ranks=[[0, 1]], backend=other)


@pytest.mark.integration
def test_a_split_may_keep_all_of_its_parents_backends_or_some(gpus):
    succeed(gpus, splits_by_backend, 2, MIXED)


def copies_the_backends_timeout(rank, backend):
    timeout = dist.group.WORLD._get_backend(GPU).options._timeout
    for group in (dist.split_group(split_ranks=[[0, 1]], timeout=timeout), dist.new_group(timeout=timeout)):
        assert hangless.get_options(group).timeout == TIMEOUT
    chosen = hangless.get_options(dist.new_group(timeout=timedelta(days=24))).timeout
    assert abs(chosen - timedelta(days=24)) < timedelta(seconds=1)  # Torch rounds it to a float.


def test_a_timeout_that_is_copied_from_nccls_options_is_the_groups(gpus):
    succeed(gpus, copies_the_backends_timeout, 2, "hangless")


def makes_pipeline_edges(rank, backend):
    from torch.distributed.pipelining._p2p import _build_p2p_edge_groups

    edges, _ = _build_p2p_edge_groups(None, {0: 0, 1: 1}, GPU)
    assert {edge: members_of(group) for edge, group in edges.items()} == {(0, 1): [0, 1], (1, 0): [1, 0]}
    assert {hangless.get_options(group).timeout for group in edges.values()} == {TIMEOUT}


@pytest.mark.integration
@pytest.mark.uses_dynamo
@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch has no groups for a pipeline's edges")
@pytest.mark.parametrize("backend", ["hangless", MIXED])
def test_a_pipeline_gets_a_group_for_each_edge(gpus, backend):
    succeed(gpus, makes_pipeline_edges, 2, backend)


def asks_for_the_backend(rank, backend):
    for group in (None, dist.new_group(), dist.split_group(split_ranks=[[0, 1]])):
        assert dist.get_backend(group) is dist.Backend.NCCL
        assert dist.get_backend_config(group) == "cuda:nccl"


@pytest.mark.integration
def test_the_takeover_answers_with_torchs_own_object_for_the_name(gpus):
    succeed(gpus, asks_for_the_backend, 2, "NCCL")


def differentiates(rank, backend):
    from torch.distributed.nn import functional

    warnings.simplefilter("ignore", FutureWarning)  # Torch has deprecated these functions.
    if is_double():
        import cuda_double

        cuda_double.device.runs_host_code = True
    leaf = on_gpu([1, 2]).requires_grad_()
    whole = functional._all_gather_base(on_gpu([0] * 4), leaf * (rank + 1))
    assert whole.tolist() == [1, 2, 2, 4]
    (whole * on_gpu([1, 2, 3, 4])).sum().backward()
    assert leaf.grad.tolist() == [[2, 4], [12, 16]][rank]


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["hangless", "nccl"])
def test_a_gather_into_one_tensor_has_a_backward_pass(gpus, backend):
    succeed(gpus, differentiates, 2, backend)


def shares_memory(rank, backend):
    from torch.distributed import _symmetric_memory as symmetric

    for group in (dist.group.WORLD, dist.split_group(split_ranks=[[0, 1]])):
        tensor = symmetric.empty(4, device=GPU).fill_(rank)
        handle = symmetric.rendezvous(tensor, group)
        torch.cuda.synchronize()
        dist.barrier()
        assert handle.get_buffer(1 - rank, (4,), tensor.dtype).tolist() == [1 - rank] * 4
        dist.barrier()


def test_symmetric_memory_finds_its_peers(gpus):
    if gpus.generation:
        pytest.skip("the double has no symmetric memory")
    env = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1"}
    gpus.succeed(_with_a_device, 2, shares_memory, "hangless", init=None, env=env)
