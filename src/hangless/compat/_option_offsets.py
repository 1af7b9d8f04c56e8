"""Finds where torch's options keep their fields, so that native code can read them without Python.

Reading one field through pybind11 costs more than moving a small tensor. A pybind11 object begins with the
address of its C++ value, but the layout of that value is no public interface. So nothing about it is assumed:
a field is looked for in objects that were given known values.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import ReduceOp

_WORD_BYTES = 8
# No class of options is nearly this large.
_MAX_BYTES = 256
_OPS = ReduceOp.MAX, ReduceOp.SUM, ReduceOp.BXOR, ReduceOp.AVG
_NUMBERS = 0x1234_5678, -1, 0, 77
# For each field: its size in bytes, and values to give it, each with the number that C++ should then hold.
_SAMPLES: dict[str, tuple[int, list[tuple[Any, int]]]] = {
    "timeout": (8, [(timedelta(milliseconds=number), number) for number in _NUMBERS]),
    "asyncOp": (1, [(bool(bit), bit) for bit in (1, 0, 0, 1, 0, 1, 1, 0)]),
    "reduceOp": (1, [(op, op.value) for op in _OPS]),
    "rootRank": (8, [(number, number) for number in _NUMBERS]),
}


class OptionOffsets(NamedTuple):
    """Where each field lies in the C++ value, or -1 if the class has none. C reads this by position."""

    timeout: int
    is_async: int
    reduce_op: int
    root: int


@functools.cache
def option_offsets(options_type: type) -> OptionOffsets | None:
    """The offsets in this class of options, or None if one of its fields cannot be found."""
    try:
        offsets = [
            _offset_of(options_type, field) if hasattr(options_type, field) else -1 for field in _SAMPLES
        ]
    except (OSError, LookupError):
        return None
    return OptionOffsets(*offsets)


def _offset_of(options_type: type, field: str) -> int:
    size, samples = _SAMPLES[field]
    objects = [options_type() for _ in samples]
    expected: dict[int, int] = {}
    for options, (value, number) in zip(objects, samples, strict=True):
        setattr(options, field, value)
        expected[_read(id(options) + object.__basicsize__, _WORD_BYTES)] = number
    if len(expected) == len(samples):  # Otherwise those were not the addresses of distinct values.
        for offset in range(0, _MAX_BYTES, size):
            if _all_hold(expected, offset, size):
                return offset
    raise LookupError(field)


def _all_hold(expected: Mapping[int, int], offset: int, size: int) -> bool:
    return all(_read(address + offset, size) == number for address, number in expected.items())


def _read(address: int, size: int) -> int:
    """The signed number at this address. The kernel copies it, so a wrong address only raises OSError."""
    reader, writer = os.pipe()
    try:
        os.write(writer, (ctypes.c_char * size).from_address(address))
        return int.from_bytes(os.read(reader, size), sys.byteorder, signed=True)
    finally:
        os.close(reader)
        os.close(writer)
