"""Settings of this process that only the `prctl` system call reaches."""

from __future__ import annotations

import ctypes

_PR_SET_PDEATHSIG = 1


def _prctl(option: int, *arguments: int) -> None:
    padded = [ctypes.c_ulong(argument) for argument in (*arguments, 0, 0, 0)[:4]]
    if ctypes.CDLL(None, use_errno=True).prctl(option, *padded) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def signal_on_parent_death(number: int) -> None:
    """Have the kernel send this process the signal `number` when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, number)
