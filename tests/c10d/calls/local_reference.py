"""Seeded values, and what reducing them must give, computed without any communication."""

import functools

import numpy as np
import torch

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS = [*SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
SATURATING = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
SMALL_FLOATS = [*SATURATING, torch.float8_e5m2, torch.float16, torch.bfloat16]
FLOATS = [*SMALL_FLOATS, torch.float32, torch.float64]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
MEANINGFUL = {
    "SUM": DTYPES,
    "PRODUCT": DTYPES,
    "AVG": INTEGERS + FLOATS + COMPLEX,
    "PREMUL_SUM": FLOATS + COMPLEX,
    **dict.fromkeys(["MIN", "MAX"], (torch.bool, *INTEGERS, *FLOATS)),
    **dict.fromkeys(["BAND", "BOR", "BXOR"], (torch.bool, *INTEGERS)),
}
_FOLDS = {
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def values(count, dtype, *seed):
    """The same on every rank for the same seed. Integers take their whole range."""
    random = np.random.default_rng(seed)
    if not count:
        return torch.empty(0, dtype=dtype)
    if dtype.is_complex:
        return values(2 * count, dtype.to_real(), *seed).view(dtype)
    if dtype.is_floating_point:
        wide = np.float64 if dtype == torch.float64 else np.float32
        return torch.from_numpy(random.random(count, wide) * 6 - 3).to(dtype)
    words = random.bit_generator.random_raw(count * dtype.itemsize // 8 + 1)
    raw = torch.from_numpy(words.view(np.uint8)[: count * dtype.itemsize])
    return raw > 127 if dtype == torch.bool else raw.view(dtype)


def _complex_product(a, b):
    real, imaginary = a[::2] * b[::2] - a[1::2] * b[1::2], a[::2] * b[1::2] + a[1::2] * b[::2]
    return np.stack([real, imaginary], 1).ravel()


def _average_of_integers(arrays):
    """Summed in 64 bits, and rounded toward zero."""
    total = np.sum(arrays, axis=0, dtype=np.int64 if arrays[0].dtype.kind == "i" else np.uint64)
    return ((total - np.fmod(total, len(arrays))) // len(arrays)).astype(arrays[0].dtype)


@np.errstate(all="ignore")
def reduced(tensors, op="SUM", factors=None):
    """In rank order, with small floats in float32 and rounded once."""
    dtype = tensors[0].dtype
    if not tensors[0].numel():
        return tensors[0].clone()
    scalar = dtype.to_real()
    wide = torch.float32 if scalar in SMALL_FLOATS else scalar
    arrays = [tensor.view(scalar).to(wide).numpy() for tensor in tensors]
    if op == "AVG" and dtype in INTEGERS:
        return torch.from_numpy(_average_of_integers(arrays))
    if op == "PREMUL_SUM":
        arrays = [array * array.dtype.type(factor) for array, factor in zip(arrays, factors, strict=True)]
    fold = _complex_product if dtype.is_complex and op == "PRODUCT" else _FOLDS.get(op, np.add)
    total = functools.reduce(fold, arrays)
    total = torch.from_numpy(total / len(arrays) if op == "AVG" else total.copy())
    if scalar in SATURATING:
        total = total.clamp(torch.finfo(scalar).min, torch.finfo(scalar).max)
    return total.to(scalar).view(dtype)


def assert_same_bits(actual, expected, about=""):
    assert (actual.dtype, actual.numel()) == (expected.dtype, expected.numel()), about
    if actual.numel():
        flat = [torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()).view(-1) for t in (actual, expected)]
        wrong = np.flatnonzero(flat[0].view(torch.uint8).numpy() != flat[1].view(torch.uint8).numpy())
        assert not wrong.size, f"{wrong.size} bytes differ, from byte {wrong[0]} of {actual.nbytes}: {about}"
