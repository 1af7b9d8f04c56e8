"""Functions of CUDA and NCCL that torch links to, but does not offer to Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch


@functools.cache
def function(name: str, *, may_block: bool) -> Callable[..., int] | None:
    """The function of this name, from the very library that torch uses. None if this build lacks it.

    One that cannot block keeps the GIL, since taking that back could cost milliseconds.
    """
    load = ctypes.CDLL if may_block else ctypes.PyDLL
    try:
        return load(str(Path(torch.__path__[0], "lib", "libtorch_cuda.so")))[name]
    except (OSError, AttributeError):
        return None
