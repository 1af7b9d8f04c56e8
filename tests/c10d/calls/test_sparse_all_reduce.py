"""`all_reduce` of sparse tensors."""

import pytest
import torch
import torch.distributed as dist
from c10d.calls.local_reference import assert_same_bits, reduced, values

pytestmark = pytest.mark.ranks(3)


def sparse(rank, entries, shape=(6, 5), sparse_dim=2, dtype=torch.float32):
    """Uncoalesced. Its values are small whole numbers, so every order of adding them is exact."""
    generator = torch.Generator().manual_seed(rank)
    rows = [torch.randint(size, (entries,), generator=generator) for size in shape[:sparse_dim]]
    indices = torch.stack(rows) if rows else torch.empty(0, entries, dtype=torch.int64)
    data = torch.randint(-9, 10, (entries, *shape[sparse_dim:]), generator=generator)
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(indices, data.to(dtype), shape)


def check(tensors, op="SUM", finish=lambda work: work.wait()):
    expected = reduced([tensor.to_dense().flatten() for tensor in tensors], op)
    tensor = tensors[dist.get_rank()]
    finish(dist.all_reduce(tensor, getattr(dist.ReduceOp, op), async_op=True))
    assert tensor.is_coalesced()
    assert torch.equal(tensor.to_dense().flatten(), expected)


@pytest.mark.integration
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("entries", [(20, 3, 9), (0, 7, 0), (0, 0, 0)], ids=str)
def test_shapes(entries):
    for shape, sparse_dim in (((6, 5), 2), ((6, 5), 1), ((4, 3, 2, 5), 2), ((7,), 1), ((3,), 0), ((4, 0), 1)):
        check([sparse(rank, entries[rank], shape, sparse_dim) for rank in range(dist.get_world_size())])


def test_dtypes_and_ops():
    for dtype in (torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64):
        for op in ("SUM", "AVG"):
            check([sparse(rank, 11, dtype=dtype) for rank in range(3)], op)
    check([sparse(rank, 11, dtype=torch.bool) for rank in range(3)])
    check([sparse(rank, 11, dtype=torch.complex64) for rank in range(3)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_same_bits_as_a_dense_tensor(dtype):
    factors = [0.3, -1.7, 1.0]
    dense = [values(3000, dtype, rank) * values(3000, torch.bool, rank, 1) for rank in range(3)]
    for name in ("SUM", "AVG", "PREMUL_SUM"):
        tensor, op = dense[dist.get_rank()].to_sparse(), getattr(dist.ReduceOp, name)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factors[dist.get_rank()]) if "MUL" in name else op)
        assert_same_bits(tensor.to_dense() + 0, reduced(dense, name, factors) + 0, name)


def test_several_steps():
    check([sparse(rank, [30_000, 1, 9000][rank], (50_000, 16), 1) for rank in range(3)])


def poll(work):
    while not work.is_completed():
        pass


@pytest.mark.parametrize(
    "finish",
    [
        pytest.param(poll, id="polling"),
        pytest.param(lambda work: work.get_future().then(lambda done: done.value()).wait(), id="future"),
        pytest.param(lambda work: dist.barrier(), id="barrier"),
        pytest.param(lambda work: dist.barrier(async_op=True).wait(), id="asynchronous barrier"),
    ],
)
def test_every_way_to_learn_of_the_end(finish):
    check([sparse(rank, 9) for rank in range(3)], finish=finish)


def test_the_callers_modes_do_not_matter():
    with torch.inference_mode():
        tensors = [sparse(rank, 9) for rank in range(3)]
    check(tensors)
    tensor = sparse(dist.get_rank(), 9)
    with torch.device("meta"):
        dist.all_reduce(tensor)
    assert torch.equal(tensor.to_dense(), sum(sparse(rank, 9).to_dense() for rank in range(3)))
