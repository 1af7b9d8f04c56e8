"""The table of the calls that `_native.FastPath` checks and issues without running Python code.

A row describes one method of a process group, with its arguments as torch passes them. It applies only to
*plain* tensors: on the CPU, dense, contiguous, real, and of no subclass. They must have one dtype, and
consist of *blocks* of one size. Any other call is declined, and is then checked in full.

csrc/bind_fast_path.c reads the rows by position, and has the same values for the three enums.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

from hangless import _native
from hangless.compat._runtime import DLPACK_API, dispatch_modes, is_profiling
from hangless.compat._world import OPTIONS, UNSET_TIMEOUT
from hangless.engines._cpu import DTYPE_CODES
from hangless.record import _layout as layout


class _Passing(IntEnum):
    """How torch passes a tensor argument."""

    ABSENT = 0
    BARE = 1
    IN_LIST = 2
    """As the only item of a list."""
    ONE_PER_RANK = 3
    """As a list with a block for each rank, which is the only item of another list."""


class _Role(IntEnum):
    INPUT = 0
    """A reduction in place also writes its result there."""
    OUTPUT = 1
    INPUT_ON_ROOT = 2
    """On the other ranks it is the output."""


class _PeerRule(IntEnum):
    """Which other rank a call names."""

    NOBODY = 0
    ROOT = 1
    """The options have it."""
    PEER = 2
    """It is passed in the place of the options."""


class _Operand(NamedTuple):
    """One tensor argument of a call."""

    passing: _Passing = _Passing.ABSENT
    role: _Role = _Role.INPUT
    has_blocks: bool = False
    """Whether its tensor holds a block for each rank, and not just one."""


class _Form(NamedTuple):
    kind: int
    options: type | None
    """The class of torch's options. A call without options is asynchronous."""
    reduces: bool = False
    peer: _PeerRule = _PeerRule.NOBODY
    first: _Operand = _Operand()
    """The result of the call's handle is this argument's tensors."""
    second: _Operand = _Operand()


_forms: list[_Form] = []


def _row(
    kind: int,
    options: str | None,
    *operands: _Operand,
    reduces: bool = False,
    peer: _PeerRule = _PeerRule.NOBODY,
) -> int:
    """Adds a row to the table, and returns its number."""
    _forms.append(_Form(kind, OPTIONS[options] if options else None, reduces, peer, *operands))
    return len(_forms) - 1


_INPUT = _Operand(_Passing.BARE, _Role.INPUT)
_OUTPUT = _Operand(_Passing.BARE, _Role.OUTPUT)
_INPUT_BLOCKS = _Operand(_Passing.BARE, _Role.INPUT, has_blocks=True)
_OUTPUT_BLOCKS = _Operand(_Passing.BARE, _Role.OUTPUT, has_blocks=True)
_LISTED_INPUT = _Operand(_Passing.IN_LIST, _Role.INPUT)
_LISTED_OUTPUT = _Operand(_Passing.IN_LIST, _Role.OUTPUT)
_FROM_ROOT = _Operand(_Passing.IN_LIST, _Role.INPUT_ON_ROOT)
_INPUT_LIST = _Operand(_Passing.ONE_PER_RANK, _Role.INPUT)
_OUTPUT_LIST = _Operand(_Passing.ONE_PER_RANK, _Role.OUTPUT)

BARRIER = _row(layout.BARRIER, "Barrier")
BROADCAST = _row(layout.BROADCAST, "Broadcast", _FROM_ROOT, peer=_PeerRule.ROOT)
ALL_REDUCE = _row(layout.ALL_REDUCE, "Allreduce", _LISTED_INPUT, reduces=True)
REDUCE = _row(layout.REDUCE, "Reduce", _LISTED_INPUT, reduces=True, peer=_PeerRule.ROOT)
ALL_GATHER = _row(layout.ALL_GATHER, "Allgather", _OUTPUT_BLOCKS, _INPUT)
ALL_GATHER_LIST = _row(layout.ALL_GATHER, "Allgather", _OUTPUT_LIST, _LISTED_INPUT)
REDUCE_SCATTER = _row(layout.REDUCE_SCATTER, "ReduceScatter", _OUTPUT, _INPUT_BLOCKS, reduces=True)
REDUCE_SCATTER_LIST = _row(layout.REDUCE_SCATTER, "ReduceScatter", _LISTED_OUTPUT, _INPUT_LIST, reduces=True)
ALL_TO_ALL = _row(layout.ALL_TO_ALL, "AllToAll", _OUTPUT_BLOCKS, _INPUT_BLOCKS)
SEND = _row(layout.SEND, None, _LISTED_INPUT, peer=_PeerRule.PEER)
RECV = _row(layout.RECV, None, _LISTED_OUTPUT, peer=_PeerRule.PEER)
RECV_FROM_ANYONE = _row(layout.RECV, None, _LISTED_OUTPUT)

FORMS = tuple(_forms)

# The native module is not linked to torch, so it is handed the objects that it must recognise.
_native.learn(
    torch.Tensor,
    DLPACK_API,
    torch.strided,
    {dtype: (code, dtype.itemsize) for dtype, code in DTYPE_CODES.items() if not dtype.is_complex},
    UNSET_TIMEOUT,
    (dispatch_modes, is_profiling),
)
