"""Finds out, in an exit handler, with which status the program has asked to end.

Python does not tell an exit handler that, and the process ends only after a teardown that takes up to a
second with torch loaded. So that a verdict need not wait for that, the two usual cases are recognised here:
the program ran to its end, or it called `sys.exit`.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from hangless.rank._errors import UnseenExit, exit_status

_outermost: FrameType | None = None
"""The main thread's first frame. Once it has ended, its last instruction shows whether it returned."""
_status: int | None = None
"""That of the call of `sys.exit` which nobody caught."""


class _Witness:
    """Travels with the exception of one `sys.exit`, and is freed with it.

    If that exception ends the program, it is freed with no frame left. But so is one that was being handled
    when another was raised. They differ in whether every frame let the exception through.
    """

    def __init__(self, status: int, caller: FrameType | None) -> None:
        self._status = status
        frames = traceback.walk_stack(caller) if caller else ()
        self._calls = [(frame, frame.f_lasti) for frame, _ in frames]

    def __del__(self) -> None:
        global _status
        is_last = sys._getframe().f_back is None and threading.get_ident() == threading.main_thread().ident
        # Of several, the exception that was raised last is freed first.
        if is_last and _status is None and all(_let_through(frame, at) for frame, at in self._calls):
            _status = self._status

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Pickles it as None, so that its exception can be sent to another process."""
        return type(None), ()


def _ended_in(frame: FrameType) -> str:
    """The name of the frame's last instruction."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _let_through(frame: FrameType, call_at: int) -> bool:
    """Whether the frame ended in that call, at the end of a `finally` or `with`, or in a bare `raise`."""
    last = _ended_in(frame)
    is_bare_raise = last == "RAISE_VARARGS" and frame.f_code.co_code[frame.f_lasti + 1] == 0
    return frame.f_lasti == call_at or last == "RERAISE" or is_bare_raise


class _WitnessedExit:
    """Takes the place of `sys.exit`. It is no function, which would become a method if a class stored it."""

    def __init__(self, exit: Callable[..., NoReturn]) -> None:
        functools.update_wrapper(self, exit)
        self._exit = exit

    def __call__(self, *args: object) -> NoReturn:
        try:
            self._exit(*args)
        except SystemExit as request:
            vars(request)["_hangless_witness"] = _Witness(exit_status(request), sys._getframe().f_back)
            raise

    def __reduce__(self) -> str:
        """Pickles it as `sys.exit`."""
        return "exit"


def watch() -> None:
    """Begins to watch how the program ends. Call it once, from any thread."""
    global _outermost
    _outermost = sys._current_frames().get(threading.main_thread().ident or 0)
    while _outermost and _outermost.f_back:
        _outermost = _outermost.f_back
    sys.exit = _WitnessedExit(sys.exit)


def take() -> SystemExit | None:
    """The request on which the process is ending. None if the program simply ran to its end."""
    global _outermost
    # Dropped, since it would keep the program's globals alive for longer than Python does.
    frame, _outermost = _outermost, None
    if _status is not None:
        return SystemExit(_status)
    has_returned = frame and _ended_in(frame).startswith("RETURN_")
    return None if has_returned else UnseenExit()
