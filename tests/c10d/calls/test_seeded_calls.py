"""Every call against the local reference, bit for bit."""

import fcntl
import os
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from c10d.calls import seeded_calls as calls
from c10d.calls.local_reference import DTYPES, MEANINGFUL, assert_same_bits
from c10d.calls.seeded_calls import CALLS, COPIES, REDUCTIONS, Case, run_a_mix

from hangless import _native
from hangless.engines import _shm

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|ComplexHalf)")
MIB = 2**20


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


@pytest.mark.ranks(1, 2, 3, 5)
def test_random_sizes_types_and_layouts():
    shared = random.Random(dist.get_world_size())
    for call in CALLS:
        for count in (0, 1, 2, 12, 60, 420, shared.randrange(100), 12 * shared.randrange(2000)):
            seed, dtype = shared.getrandbits(32), shared.choice(DTYPES)
            Case(seed, count, dtype, strided=seed % 3 > 0).start(call).verify()


@pytest.mark.integration
@pytest.mark.ranks(3)
def test_many_calls_in_flight():
    run_a_mix(1, 80)


@pytest.mark.ranks(1, 2, 3)
def test_every_op_on_every_dtype():
    seed = 0
    for op, dtypes in MEANINGFUL.items():
        for dtype in dtypes:
            # For complex tensors torch itself refuses all but sums in all_reduce.
            everywhere = calls.reduce_scatter_tensor if dtype.is_complex else calls.all_reduce
            for call, count in ((everywhere, 2100), (calls.reduce, 3), (calls.reduce_scatter, 37)):
                seed += 1
                Case(seed, count, dtype, op).start(call).verify()


@pytest.mark.ranks(3)
def test_every_op_over_several_steps():
    for seed, (op, dtypes) in enumerate(MEANINGFUL.items()):
        dtype = torch.bfloat16 if torch.bfloat16 in dtypes else torch.int16
        Case(seed, 600_000, dtype, op).start(calls.all_reduce).verify()


@pytest.mark.ranks(2, 3, 5)
def test_reductions_around_each_cut_off():
    size = dist.get_world_size()
    buffer = _shm._geometry(size)[1] // (2 if size == 2 else 1)
    slot, one_phase = buffer // size // 64 * 64, min(_shm._one_phase_bytes(size), buffer)
    whole = around(
        *(16, 64, 1024, 3072, 16384),
        *(one_phase, slot * size, slot * size + 64 * size, buffer, 2 * slot * size),
    )
    for count in whole:
        for call in (calls.all_reduce, calls.reduce):
            Case(count, count, torch.uint8).start(call).verify()
    for count in around(slot, 2 * slot):
        for call in (calls.reduce_scatter, calls.reduce_scatter_tensor):
            Case(count, count, torch.uint8).start(call).verify()


@pytest.mark.ranks(2, 3)
def test_copies_around_each_cut_off():
    size = dist.get_world_size()
    _, buffer, ring, _ = _shm._geometry(size)
    slot = buffer // (size - 1) // 64 * 64
    piece = 128 * 1024
    for some, counts in (
        ((calls.broadcast, calls.all_gather, calls.gather), around(8192, buffer // 2, buffer, buffer + 8192)),
        ((calls.scatter, calls.all_to_all, calls.all_to_all_even), around(slot // 2, slot, 2 * slot)),
        ((calls.ring, calls.relay, calls.batch), around(32, 8192, 16384, 65536, 4 * piece, ring, 9 * piece)),
    ):
        for call in some:
            for count in counts:
                Case(count, count, torch.uint8).start(call).verify()


@pytest.mark.ranks(2, 3)
def test_contiguous_tensors_over_several_steps():
    """Two ranks fill a step's buffer while they reduce the last one, unless its slice is the longer."""
    count = _shm._geometry(dist.get_world_size())[1] * 5 // 8 + 7
    for seed, call in enumerate(REDUCTIONS + COPIES + 6 * [calls.reduce_scatter]):
        Case(seed, count).start(call).verify()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", [calls.broadcast, calls.reduce, calls.gather, calls.scatter, calls.ring])
def test_pieces_arrive_whole_with_either_kind_of_stores(call):
    """One piece in 127 is written with the kind that is not the current choice, so these have both."""
    for seed in range(300):
        Case(seed, 2100 + seed).start(call).verify()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("count", [5, 3000, 150_000])
def test_a_gathered_block_may_be_any_ranks_place_in_the_output(count):
    case = Case(count, count)
    for place in case.ranks:
        output = torch.zeros(case.size, count)
        calls.all_gather_single(output.view(-1), output[place].copy_(case.values(case.rank)))
        assert_same_bits(output, torch.stack([case.values(rank) for rank in case.ranks]))


@pytest.mark.ranks(2)
def test_an_output_that_is_passed_twice_gets_one_whole_block():
    output = torch.zeros(8192)
    dist.all_gather([output] * 2, torch.full((8192,), 1.0 + dist.get_rank()))
    assert output.unique().tolist() in ([1], [2])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("count", [5, 3000, 150_000])
def test_a_scattered_sum_may_land_on_any_block_of_the_input(count):
    case = Case(count, count)
    for place in case.ranks:
        input = torch.stack([case.values(case.rank, to) for to in case.ranks])
        calls.reduce_scatter_single(input[place], input.view(-1))
        assert_same_bits(input[place], case.reduced(case.rank))


@pytest.mark.ranks(2, 3)
def test_strided_tensors_over_several_steps():
    count = (_shm._geometry(dist.get_world_size())[1] // 8 // 420 + 9) * 420
    for seed, call in enumerate(REDUCTIONS + COPIES):
        Case(seed, count, torch.float64, strided=True).start(call).verify()


def makes_a_few_calls(rank, world_size, init_method, gate):
    with gate.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    dist.init_process_group("hangless", init_method, rank=rank, world_size=world_size)
    for seed, call in enumerate([calls.all_gather_tensor, calls.all_to_all_uneven, calls.reduce_scatter]):
        Case(seed, 9, torch.int32).start(call).verify()
    Case(3, 2000, op="AVG").start(calls.all_reduce).verify()
    Case(4, 9000).start(calls.ring).verify()
    dist.destroy_process_group()


def test_the_largest_group(jobs, tmp_path):
    """Not on a pool, each of whose ranks would start a pytest of its own."""
    gate = tmp_path / "gate"
    with gate.open("w") as file:
        # Ranks sleep until all are forked. Looking for their peers, they would starve the fork server.
        fcntl.flock(file, fcntl.LOCK_EX)
        ranks = jobs.start(makes_a_few_calls, 64, gate, timeout=None)
    outcomes = ranks.wait(100)
    assert [outcome.exit_code for outcome in outcomes] == [0] * 64, jobs.output_so_far()


def test_shared_memory_is_at_most_4_mib_a_rank():
    for size in range(1, _native.MAX_RANKS + 1):
        assert _native.segment_bytes(_shm._geometry(size)) <= 4 * MIB * size


@pytest.mark.ranks(2)
def test_over_2_gib():
    period, rank = 1_000_003, dist.get_rank()
    case = Case(0, period, torch.uint8)
    # NumPy asks for huge pages. With small ones, touching this memory takes longer than the calls do.
    rows = torch.from_numpy(numpy.empty((2**31 // period + 2, period), numpy.uint8))

    def assert_rows_are(expected):
        assert all(row.numpy().tobytes() == expected for row in rows)

    dist.all_reduce(rows.copy_(case.values(rank)))
    assert_rows_are(case.reduced().numpy().tobytes())
    if rank == 0:
        dist.send(rows.copy_(case.values(0)), 1)
    else:
        dist.recv(rows, 0)
        assert_rows_are(case.values(0).numpy().tobytes())
    with open(f"/proc/{os.getpid()}/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "memfd:hangless " in line]
    assert 0 < sum(int(end, 16) - int(start, 16) for start, end in ranges) <= 2 * 4 * MIB
