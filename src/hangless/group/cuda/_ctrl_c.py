"""Ctrl-C for a main thread that waits for a stream, as in `.item()`, where Python cannot deliver it."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable

from hangless.engines.nccl._polling import StreamCall
from hangless.group._group import Group
from hangless.group.cuda._group import CudaGroup

_PATIENCE = 0.1


def _place_of_main_thread() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (frame, frame.f_lasti)


def _holding_up_streams(gpu: CudaGroup) -> set[StreamCall]:
    gpu.comm.poll_events()
    return {call for call in gpu.comm.pending_on_streams() if call.has_started and call.is_ordered}


def release_main_thread(groups: Iterable[Group]) -> None:
    """Aborts the groups that it may be waiting for, unless it or their calls move on by themselves."""
    held = {group.gpu: calls for group in groups if group.gpu and (calls := _holding_up_streams(group.gpu))}
    place = _place_of_main_thread()
    time.sleep(_PATIENCE * bool(held))
    for gpu, calls in held.items():
        if calls & _holding_up_streams(gpu) and _place_of_main_thread() == place:
            gpu.job.arming.spared.add(threading.main_thread().ident)  # It has KeyboardInterrupt coming.
            gpu.abort("KeyboardInterrupt", interrupted=True)
