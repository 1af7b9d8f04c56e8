"""Ctrl-C for a main thread that waits for a stream, as in `.item()`, where Python cannot deliver it."""

from __future__ import annotations

import sys
import threading
import time

from hangless.engines.nccl._call import StreamCall
from hangless.engines.nccl._launching import StreamComm
from hangless.group.cuda._state import CudaState

# A call that is only slow, or a main thread that is not waiting, moves on within this long.
_PROGRESS_CHECK_DELAY = 0.1


def _main_thread_position() -> object:
    """Something that compares equal for as long as the main thread stays at one instruction."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (frame, frame.f_lasti)


def _calls_blocking_streams(comm: StreamComm) -> set[StreamCall]:
    comm.poll_events()
    is_launching = comm.communicator.has_inside(threading.main_thread().ident)
    return {
        call for call in comm.pending_on_streams() if call.started_at and (call.is_ordered or is_launching)
    }


def release_main_thread(state: CudaState) -> None:
    """Aborts the groups that the main thread may be waiting for, unless it or their calls move on."""
    suspects = []
    for group, comm in list(state.open_groups.items()):
        if calls := _calls_blocking_streams(comm):
            suspects.append((group, comm, calls))
    if not suspects:
        return
    position = _main_thread_position()
    time.sleep(_PROGRESS_CHECK_DELAY)
    for group, comm, calls in suspects:
        if calls & _calls_blocking_streams(comm) and _main_thread_position() == position:
            state.async_errors.spared.add(threading.main_thread().ident)  # It has KeyboardInterrupt coming.
            group.abort("KeyboardInterrupt", interrupted=True)
