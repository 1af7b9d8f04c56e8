"""Compares the result of every call between hosts with a local computation, bit for bit."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
from c10d.calls import seeded_calls as calls
from c10d.calls import test_seeded_calls as on_one_host
from c10d.calls.local_reference import INTEGERS, MEANINGFUL
from c10d.calls.seeded_calls import CALLS, COPIES, REDUCTIONS, Case, run_a_mix

from hangless.engines.multihost import _algorithms, _headers, _p2p

# A letter for each rank names its host. Where only the first host has several ranks, reducing within hosts
# and then between them adds in rank order. Elsewhere only integers give the reference's bits.
IN_RANK_ORDER = ["ab", "abc", "aab"]
UNEVEN = ["aabb", "abab", "babcb", "abbcde"]


def quietly(rank, function, *args):
    warnings.filterwarnings("ignore", ".*(deprecated|ComplexHalf)")
    function(*args)


def shrink_the_steps():
    """Lowers the limits on steps and inline data, so that small tensors take many steps."""
    _algorithms._STEP_BYTES = 4096
    _algorithms._MIN_PIECE_BYTES = 1024
    _p2p._PIECE_BYTES = 4096
    _p2p._MAX_INLINE_BYTES = 256
    dist.group.WORLD._group.engine.comm._header_exchange.max_inline_bytes = 256


def all_calls(dtypes):
    shrink_the_steps()
    shared = random.Random(dist.get_world_size())
    for call in CALLS:
        for count in (0, 1, 12, 420, 12 * shared.randrange(600)):
            seed = shared.getrandbits(32)
            dtype = shared.choice(dtypes)
            Case(seed, count, dtype, strided=seed % 3 > 0).start(call).verify()


@pytest.mark.parametrize("hosts", IN_RANK_ORDER + UNEVEN)
def test_random_sizes_types_and_layouts(jobs, hosts):
    dtypes = MEANINGFUL["SUM"] if hosts in IN_RANK_ORDER else INTEGERS
    jobs.succeed(quietly, len(hosts), all_calls, dtypes, hosts=hosts)


def every_op():
    shrink_the_steps()
    on_one_host.test_every_op_on_every_dtype()


@pytest.mark.parametrize("hosts", ["ab", "aab"])
def test_every_op_on_every_dtype(jobs, hosts):
    jobs.succeed(quietly, len(hosts), every_op, hosts=hosts)


@pytest.mark.integration
def test_many_calls_in_flight(jobs):
    jobs.succeed(quietly, 3, run_a_mix, 1, 60, hosts="aab")


def at_full_size():
    size = dist.get_world_size()
    comm = dist.group.WORLD._group.engine.comm
    max_inline = _headers._MAX_TOTAL_INLINE_BYTES // size // 16 * 16
    for count in (max_inline, max_inline + 1, 3 * _algorithms.piece_bytes(2) + 5):
        for call in REDUCTIONS + COPIES:
            Case(count, count, torch.uint8).start(call).verify()
    staged = sum(staging.size for staging in comm._algorithms.stagings)
    large = torch.ones(2**24, dtype=torch.bfloat16)
    dist.all_reduce(large)
    assert large.eq(size).all()
    # Strided tensors and weighted inputs need buffers of their own.
    for op in (dist.ReduceOp.SUM, dist._make_nccl_premul_sum(1.0)):
        strided = torch.ones(2**23)[::2]
        dist.all_reduce(strided, op)
        assert strided.eq(size).all()
    dist.reduce_scatter_tensor(torch.empty(2**22), torch.ones(size * 2**22))
    assert max(staged, sum(staging.size for staging in comm._algorithms.stagings)) <= 64 * 2**20


@pytest.mark.parametrize("hosts", ["ab", "aba", "abab"])
def test_large_tensors_take_bounded_staging(jobs, hosts):
    jobs.succeed(quietly, len(hosts), at_full_size, hosts=hosts)


def sums_of_floats(rank):
    case = Case(5, 300_000)
    tensor = case.values(rank)
    dist.all_reduce(tensor)
    torch.testing.assert_close(tensor, case.reduced())
    halves = torch.full((300_000,), 256.0 if rank == 0 else 1.0, dtype=torch.bfloat16)
    dist.all_reduce(halves)
    assert halves.eq(260).all()  # Rounded once, from 259. Rounding on each host would give 258.
    return tensor.numpy().tobytes()


def test_all_ranks_get_the_same_bits_and_halves_are_added_in_float32(jobs):
    assert len(set(jobs.succeed(sums_of_floats, 4, hosts="abab"))) == 1


def engines(rank):
    groups = [dist.group.WORLD, *(dist.new_group(ranks) for ranks in ([0, 1], [0, 2], [2, 3]))]
    groups = [group for group in groups if isinstance(group, dist.ProcessGroup)]
    for group in groups:
        Case(1, 100, torch.int32, group=group).start(calls.all_reduce).verify()
    return [group._group.cpu.formation.engine_name for group in groups]


def test_the_engine_is_chosen_for_each_group(jobs):
    both = "shm and gloo"
    expected = [[both, "shm", "gloo"], [both, "shm"], [both, "gloo", "shm"], [both, "shm"]]
    assert jobs.succeed(engines, 4, hosts="aabb") == expected


def discards_its_result(rank):
    tensor = torch.full((100_000,), float(rank))
    outputs = [torch.empty_like(tensor)] * 3 if rank == 0 else [torch.empty_like(tensor) for _ in range(3)]
    dist.all_gather(outputs, tensor)
    return [float(output.max()) for output in outputs]


def test_a_leaders_outputs_may_all_be_one_tensor(jobs):
    assert jobs.succeed(discards_its_result, 3, hosts="aab")[1:] == [[0, 1, 2]] * 2
