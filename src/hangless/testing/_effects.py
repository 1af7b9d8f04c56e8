"""What each planted fault does.

Each effect makes the fault really happen, and the diagnosis finds it as it would any other. An effect runs
just before one of the rank's calls. If it returns, that call goes ahead and raises the group's verdict.

Effects make their own calls through the `_run` of the class, which bypasses the one that `_plant.py` has put
on the instance. So those calls are not counted.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from hangless.c10d._api import abort
from hangless.c10d._arguments import LooseOptions
from hangless.rank._errors import CollectiveError
from hangless.rank._job import running_jobs
from hangless.rank._lifecycle import Phase
from hangless.record._reader import LedgerReader
from hangless.system._threads import start_thread
from hangless.testing._stacks import is_harness_code
from hangless.testing._this_process import flush_output

if TYPE_CHECKING:
    from hangless.c10d._process_group import ProcessGroupHangless

INTERRUPTED = "interrupted"
_REASON = "planted by hangless.testing.plant"
_UNUSED_TAG = 2**63 - 1  # The tag of a receive that no send of the program should match.
# Seconds between checks of the group. Short, so that a test hardly waits longer for it.
_POLL_INTERVAL = 0.005


class PlantedError(Exception):
    """The exception with which the fault "raised" ends a rank."""


def _leave_and_exit(error: BaseException | None) -> NoReturn:
    """Leave every job and end the process.

    Raising instead would let the program's `except` undo the fault.
    """
    try:
        for job in running_jobs():
            job.leave("exited", error)
        flush_output()
    finally:
        os._exit(1 if error else 0)


def _raise(process_group: ProcessGroupHangless, call: str) -> NoReturn:
    """End the rank as an uncaught exception in the user's call would, with a traceback."""
    trace = None
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not is_harness_code(frame.f_code.co_filename):
            trace = TracebackType(trace, frame, frame.f_lasti, line)
    error = PlantedError(_REASON).with_traceback(trace)
    try:
        sys.excepthook(PlantedError, error, trace)
    finally:
        _leave_and_exit(error)


def _call_another(process_group: ProcessGroupHangless, call: str) -> None:
    """Cause a mismatch: call a barrier, or a broadcast if the other ranks call a barrier."""
    blocking = LooseOptions(asyncOp=False)
    start: Any = process_group._group.engine.barrier
    other = "barrier"
    args: list[object] = []
    if call == "barrier":
        start = process_group._group.engine.broadcast
        other = "broadcast"
        args = [torch.zeros(1, device="cpu"), 0]
    with contextlib.suppress(CollectiveError):
        type(process_group)._run(process_group, other, blocking, (), start, *args)


def _wait_for_itself(process_group: ProcessGroupHangless, call: str) -> None:
    """Cause a deadlock, by receiving from this rank itself.

    That cycle needs nothing of the peers, and has a culprit even among two ranks.
    """
    group = process_group._group
    tensor = torch.zeros(1, device="cpu")
    args = group.engine.recv, tensor, group.rank, _UNUSED_TAG
    with contextlib.suppress(CollectiveError):
        type(process_group)._run(process_group, "recv", LooseOptions(), (), *args).wait()


def _stay_away(process_group: ProcessGroupHangless, call: str) -> None:
    """Make no call until the group has a verdict."""
    group = process_group._group
    # Once the peers have all left, nobody will miss this rank.
    while group.supervised.phase is Phase.OPEN and group.engine.comm.departed.bit_count() < group.size - 1:
        time.sleep(_POLL_INTERVAL)


def _interrupt(process_group: ProcessGroupHangless, call: str) -> None:
    """Send the main thread SIGINT while it waits in a call, as Ctrl-C would."""
    group = process_group._group

    def interrupt_once_it_waits() -> None:
        ledger = LedgerReader(os.dup(group.context.ledger.fd))
        with contextlib.closing(ledger):
            while group.supervised.phase is Phase.OPEN:
                if any(op.tag == _UNUSED_TAG and op.waiters for op in ledger.snapshot().operations):
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                    break
                time.sleep(_POLL_INTERVAL)
        wait_ended.wait()  # While this thread lives, the wait cannot be proved a deadlock.

    wait_ended = threading.Event()
    start_thread("plant", interrupt_once_it_waits, may_run_user_code=True)
    try:
        _wait_for_itself(process_group, call)  # The call itself might be over before the signal came.
    finally:
        wait_ended.set()


# Each fault's effect. It takes the process group, and the name of the call that is about to be made.
EFFECTS: dict[str, Callable[[ProcessGroupHangless, str], None]] = {
    "died": lambda *_: signal.raise_signal(signal.SIGKILL),
    "exited": lambda *_: _leave_and_exit(None),
    "raised": _raise,
    "mismatch": _call_another,
    "deadlock": _wait_for_itself,
    "absent": _stay_away,
    "frozen": lambda *_: signal.raise_signal(signal.SIGSTOP),
    "aborted": lambda process_group, _: abort(process_group, _REASON),
    INTERRUPTED: _interrupt,
}
