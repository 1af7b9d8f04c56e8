"""Tells a loop that is left by `break` or `return` from one that is left by an exception.

Python closes the loop's iterator in both cases, and hides the exception while it does. The state is whole
only in the first. So this looks at the instruction with which the loop's own frame drops the iterator.
"""

from __future__ import annotations

import dis
import inspect
from types import FrameType

# These drop a value and raise nothing. During an exception, a frame is still at the instruction that raised.
_DROPPING = ("POP_TOP", "POP_ITER")


def loop_frame(frame: FrameType | None) -> FrameType | None:
    """The frame with the `for` statement, given the iterator's caller. It skips wrappers such as tqdm's."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def is_breaking(frame: FrameType) -> bool:
    """Whether this frame, which is closing its iterator, does so on purpose."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPPING
