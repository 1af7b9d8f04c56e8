"""Tensors that are not a plain block of memory of their own."""

import pytest
import torch
import torch.distributed as dist
from c10d.calls.local_reference import assert_same_bits, reduced, values
from c10d.calls.seeded_calls import Case, all_gather_single, reduce_scatter_single

pytestmark = pytest.mark.ranks(3)
# One step, and several.
COUNTS = [10, 300_000]


def test_no_dimensions():
    case = Case(1, 1)
    mine = case.values(case.rank).view(())
    total, gathered, part = mine.clone(), torch.empty(3), torch.empty(())
    dist.all_reduce(total)
    all_gather_single(gathered, mine)
    reduce_scatter_single(part, gathered, dist.ReduceOp.MAX)
    assert_same_bits(total, case.reduced())
    assert_same_bits(gathered, torch.cat([case.values(rank) for rank in case.ranks]))
    assert_same_bits(part, mine)


def test_memory_formats_may_differ_between_ranks():
    case = Case(2, 120)
    tensor = case.values(case.rank).view(2, 3, 4, 5)
    tensor = [tensor, tensor.to(memory_format=torch.channels_last), tensor.mT.contiguous().mT][case.rank]
    strides = tensor.stride()
    dist.all_reduce(tensor)
    assert_same_bits(tensor, case.reduced())
    assert tensor.stride() == strides


def test_inputs_may_be_expanded_or_overlap_themselves():
    case = Case(3, 6)
    for spread in (lambda t: t.expand(4, 6), lambda t: t[:, None].expand(6, 4), lambda t: t.unfold(0, 3, 1)):
        inputs = [spread(case.values(rank)) for rank in case.ranks]
        gathered, total = torch.empty(3 * inputs[0].numel()), torch.empty(inputs[0].numel() // 3)
        all_gather_single(gathered, inputs[case.rank])
        reduce_scatter_single(total, inputs[case.rank])
        assert_same_bits(gathered, torch.stack(inputs))
        assert_same_bits(total, reduced([t.flatten().chunk(3)[case.rank] for t in inputs]))


def test_a_lazily_conjugated_input():
    case = Case(4, 6, torch.complex64)
    total = torch.empty(2, dtype=torch.complex64)
    reduce_scatter_single(total, case.values(case.rank).conj())
    assert_same_bits(total, case.reduced().conj().chunk(3)[case.rank])


def test_parameters_and_inference_tensors():
    case = Case(5, 9)
    with torch.inference_mode():
        inferred = case.values(case.rank).clone()
    for tensor in (torch.nn.Parameter(case.values(case.rank)), inferred):
        dist.all_reduce(tensor)
        assert_same_bits(tensor, case.reduced())


def test_a_copy_on_write_clone_leaves_its_source_alone():
    case = Case(6, 9)
    source = case.values(case.rank).clone()
    clone = source._lazy_clone()
    dist.all_reduce(clone)
    assert_same_bits(clone, case.reduced())
    assert_same_bits(source, case.values(case.rank))


def test_dtypes_that_can_only_be_copied():
    for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.bits16):
        data = values(24, torch.uint8, dist.get_rank())
        dist.broadcast(data.view(dtype), 1)
        assert_same_bits(data, values(24, torch.uint8, 1))


def test_a_copy_needs_only_the_bytes_to_agree():
    data = values(24, torch.uint8, dist.get_rank())
    dist.broadcast(data.view([torch.uint8, torch.int32, torch.float64][dist.get_rank()]), 2)
    assert_same_bits(data, values(24, torch.uint8, 2))


def test_all_to_all_splits_rows():
    case = Case(7, 0)
    rows = [[1, 0, 2], [3, 1, 0], [0, 4, 2]]
    sent = [case.values(case.rank, to, 6 * rows[case.rank][to]).view(-1, 2, 3) for to in case.ranks]
    expected = [case.values(rank, case.rank, 6 * rows[rank][case.rank]) for rank in case.ranks]
    splits = [row[case.rank] for row in rows]
    output = torch.empty(3, 2, sum(splits)).permute(2, 1, 0)
    dist.all_to_all_single(output, torch.cat(sent), splits, rows[case.rank])
    assert_same_bits(output, torch.cat(expected))


def places(count):
    """Where a part may start in the whole: on this rank's part, on another's, or across two."""
    rank = dist.get_rank()
    return [rank * count, (rank + 1) % 3 * count, 1, count + count // 2]


@pytest.mark.parametrize("count", COUNTS)
def test_all_gather_in_place(count):
    case = Case(8, count)
    expected = torch.cat([case.values(rank) for rank in case.ranks])
    for start in places(count):
        whole = case.values(case.rank, 1, 3 * count)
        all_gather_single(whole, whole[start : start + count].copy_(case.values(case.rank)))
        assert_same_bits(whole, expected, start)
    whole = case.values(case.rank, 1, 3 * count)
    dist.all_gather(list(whole.chunk(3)), whole[::3].copy_(case.values(case.rank)))
    assert_same_bits(whole, expected)


@pytest.mark.parametrize("count", COUNTS)
def test_reduce_scatter_in_place(count):
    case = Case(9, 3 * count)
    total = case.reduced().chunk(3)[case.rank]
    for start in places(count):
        whole, expected = case.values(case.rank), case.values(case.rank)
        expected[start : start + count] = total
        reduce_scatter_single(whole[start : start + count], whole)
        assert_same_bits(whole, expected, start)


@pytest.mark.parametrize("count", COUNTS)
def test_all_to_all_in_place(count):
    case = Case(10, 3 * count)
    expected = torch.cat([case.values(rank).chunk(3)[case.rank] for rank in case.ranks])
    for read, written in ((0, 0), (0, 1), (1, 0), (0, count), (count, 0)):
        memory = case.values(case.rank, 1, 4 * count)
        input, output = memory[read:][: 3 * count], memory[written:][: 3 * count]
        dist.all_to_all_single(output, input.copy_(case.values(case.rank)))
        assert_same_bits(output, expected, (read, written))


@pytest.mark.parametrize("count", COUNTS)
def test_scatter_and_gather_in_place(count):
    case = Case(11, 3 * count)
    for start in places(count):
        whole = case.values(case.rank)
        parts, mine = list(whole.chunk(3)) if case.rank == 1 else None, whole[start : start + count]
        dist.scatter(mine, parts, 1)
        assert_same_bits(mine, case.values(1).chunk(3)[case.rank], start)
        dist.gather(mine, parts, 1)
        if parts:
            assert_same_bits(whole, case.values(1), start)


@pytest.mark.parametrize("count", COUNTS)
def test_coalesced_tensors_that_overlap_are_reduced_once(count):
    case = Case(12, count)
    tensor = case.values(case.rank)
    with dist._coalescing_manager():
        for part in (tensor, tensor[3:], tensor):
            dist.all_reduce(part)
    assert_same_bits(tensor, case.reduced())


def test_an_asynchronous_call_keeps_its_tensors_alive():
    case = Case(13, 100_000)
    gathered = torch.empty(3, case.count)
    all_gather_single(gathered.view(-1), case.values(case.rank).clone(), async_op=True)
    dist.all_reduce(case.values(case.rank).clone(), async_op=True)
    litter = [torch.zeros(case.count) for _ in range(4)]
    dist.barrier()
    assert_same_bits(gathered, torch.cat([case.values(rank) for rank in case.ranks]))
    assert not any(tensor.any() for tensor in litter)


def test_outputs_too_large_for_the_caches_at_odd_addresses():
    rank, part = dist.get_rank(), 2**26 // 3 + 77
    inputs = [values(3 * part, torch.uint8, seed) for seed in range(3)]
    room = torch.zeros(3 * part + 10, dtype=torch.uint8)
    output, mine = room[5:-5], slice(rank * part, (rank + 1) * part)
    all_gather_single(output, inputs[rank][:part])
    assert output.equal(torch.cat([input[:part] for input in inputs]))
    dist.all_to_all_single(output, inputs[rank])
    assert output.equal(torch.cat([input[mine] for input in inputs]))
    sending = dist.isend(inputs[rank], (rank + 1) % 3)
    dist.recv(output, (rank - 1) % 3)
    sending.wait()
    assert output.equal(inputs[rank - 1])
    assert not room[:5].any()
    assert not room[-5:].any()
