"""The table of the calls that `_native.FastPath` checks and issues without running Python code.

A row describes one method of a process group, with its arguments as torch passes them. It applies only to
*plain* tensors: on the CPU, dense, contiguous, real, and of no subclass. They must have one dtype, and
consist of *blocks* of one size. Any other call is declined, and is then checked in full.

csrc/bind_fast_path.c reads the rows by position, and has the same values for the two enums.
"""

from __future__ import annotations

from enum import IntEnum
from types import CodeType
from typing import NamedTuple

import torch

from hangless import _native
from hangless.compat._option_offsets import OptionOffsets, option_offsets
from hangless.compat._runtime import DLPACK_API, dispatch_modes, is_profiling
from hangless.compat._world import OPTIONS, UNSET_TIMEOUT, callers_in_blocking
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


class _Operand(NamedTuple):
    """One tensor argument of a call."""

    passing: _Passing = _Passing.ABSENT
    role: _Role = _Role.INPUT
    has_blocks: bool = False
    """Whether its tensor holds a block for each rank, and not just one."""


class _Form(NamedTuple):
    """A row of the table."""

    kind: int
    options: type | None
    """The class of torch's options, or None for a send or a receive."""
    offsets: OptionOffsets | None
    """Where the options keep their fields. If they could not be found, every such call is declined."""
    has_peer: bool
    """Whether another rank is passed in the place of the options."""
    blocking_callers: tuple[CodeType, CodeType] | None
    """A call without options is asynchronous, unless these are its caller and its caller's caller."""
    first: _Operand = _Operand()
    """The result of the call's handle is this argument's tensors."""
    second: _Operand = _Operand()


_forms: list[_Form] = []


def _collective(kind: int, options: str, *operands: _Operand) -> int:
    """Adds a row to the table, and returns its number."""
    _forms.append(_Form(kind, OPTIONS[options], option_offsets(OPTIONS[options]), False, None, *operands))
    return len(_forms) - 1


def _message(kind: int, operand: _Operand, blocking_function: str | None) -> int:
    """Adds the row of a send or a receive, and returns its number.

    `blocking_function` is "send" or "recv", as torch names it. None stands for a receive from any rank.
    """
    callers = callers_in_blocking(blocking_function) if blocking_function else None
    _forms.append(_Form(kind, None, None, blocking_function is not None, callers, operand))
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

BARRIER = _collective(layout.BARRIER, "Barrier")
BROADCAST = _collective(layout.BROADCAST, "Broadcast", _FROM_ROOT)
ALL_REDUCE = _collective(layout.ALL_REDUCE, "Allreduce", _LISTED_INPUT)
REDUCE = _collective(layout.REDUCE, "Reduce", _LISTED_INPUT)
ALL_GATHER = _collective(layout.ALL_GATHER, "Allgather", _OUTPUT_BLOCKS, _INPUT)
ALL_GATHER_LIST = _collective(layout.ALL_GATHER, "Allgather", _OUTPUT_LIST, _LISTED_INPUT)
REDUCE_SCATTER = _collective(layout.REDUCE_SCATTER, "ReduceScatter", _OUTPUT, _INPUT_BLOCKS)
REDUCE_SCATTER_LIST = _collective(layout.REDUCE_SCATTER, "ReduceScatter", _LISTED_OUTPUT, _INPUT_LIST)
ALL_TO_ALL = _collective(layout.ALL_TO_ALL, "AllToAll", _OUTPUT_BLOCKS, _INPUT_BLOCKS)
SEND = _message(layout.SEND, _LISTED_INPUT, "send")
RECV = _message(layout.RECV, _LISTED_OUTPUT, "recv")
RECV_FROM_ANYONE = _message(layout.RECV, _LISTED_OUTPUT, None)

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
