"""Infinities, NaNs, subnormal numbers and rounding."""

import pytest
import torch
import torch.distributed as dist
from c10d.calls.local_reference import FLOATS, SMALL_FLOATS, assert_same_bits, reduced, values

OPS = ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]


def check(inputs, op):
    tensor, expected = inputs[dist.get_rank()].clone(), reduced(inputs, op)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    torch.testing.assert_close(
        tensor.double(), expected.double(), rtol=0, atol=0, equal_nan=True, msg=f"{tensor.dtype} {op}"
    )
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert_same_bits(tensor, first, "even a NaN has the same bits on all ranks")


@pytest.mark.ranks(2)
def test_every_code_of_the_small_floats():
    for dtype in SMALL_FLOATS:
        codes = torch.arange(2**16)
        # For one byte, every pair. For two, every code with some other.
        pair = (codes % 256, codes // 256) if dtype.itemsize == 1 else (codes, codes * 40_503 % 2**16)
        inputs = [half.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype) for half in pair]
        for op in OPS:
            check(inputs, op)


@pytest.mark.ranks(3)
def test_infinities_and_nans_from_any_rank():
    for dtype in FLOATS:
        limits = torch.finfo(dtype)
        special = [torch.nan, torch.inf, -torch.inf, limits.max, limits.min, limits.tiny / 2, -0.0, 1.5]
        triples = torch.cartesian_prod(*[torch.tensor(special, dtype=torch.float64)] * 3)
        for op in OPS:
            check([column.contiguous().to(dtype) for column in triples.T], op)


@pytest.mark.ranks(3)
def test_half_types_do_not_round_between_ranks():
    for dtype in (torch.float16, torch.bfloat16):
        small = values(100, dtype, 1)
        tensor = [torch.full_like(small, 4096), small.clone(), torch.full_like(small, -4096)][dist.get_rank()]
        dist.all_reduce(tensor)
        torch.testing.assert_close(tensor, small, rtol=0, atol=2**-11)
