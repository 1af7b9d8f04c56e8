"""Finds out which threads wait for a watched collective, from their stacks. The program pays nothing."""

from __future__ import annotations

import os
import threading
from enum import Enum, auto
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from hangless.record._frames import API_FILES
from hangless.system._cpu_time import thread_cpu_seconds
from hangless.system._threads import frames_of_other_threads

_TORCH_FOLDERS = tuple(os.path.join(folder, "") for folder in torch.__path__)
# A thread that has used less processor time than this since the last look is asleep.
_MAX_ASLEEP_SECONDS = 0.0005


class How(Enum):
    """The way in which a thread waits."""

    IN_CALL = auto()
    """In a blocking function of torch.distributed, and so for the last call that it has made."""
    ON_HANDLE = auto()
    """In `Work.wait`, for a call of which nothing says which it is."""
    WITH_TIMEOUT = auto()
    """Likewise, but with a timeout of its own."""
    INSIDE_TORCH = auto()
    """Asleep in torch's C++, as in DDP's backward pass. It may as well wait for something else."""


WAITING_CODE: dict[CodeType, How] = {}
"""The wrappers of `Work.wait`, which enter themselves here."""


class WaitingThread(NamedTuple):
    """A thread that waits. Keep none beyond a round, or its frames keep the program's tensors alive."""

    ident: str
    """As the Flight Recorder writes it."""
    how: How
    frame: FrameType


class WaitFinder:
    """Looks at the threads once in each round. A thread waits if two looks find it at the same place."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int, float]] = {}

    @property
    def has_candidates(self) -> bool:
        """Whether the last look found any thread at a place where it may be waiting."""
        return bool(self._places)

    def forget(self) -> None:
        """Call it in each round that has no look."""
        self._places = {}

    def look(self) -> list[WaitingThread]:
        before, self._places = self._places, {}
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        native_ids[threading.main_thread().ident] = os.getpid()  # Python may keep the parent's after a fork.
        found = []
        for ident, top in frames_of_other_threads().items():
            how = WAITING_CODE.get(top.f_code)
            caller = (top.f_back if how else None) or top
            used = 0.0
            if how is How.ON_HANDLE and caller.f_code.co_filename.endswith(API_FILES):
                how = How.IN_CALL
            elif how is None:
                native_id = native_ids.get(ident)
                if not (native_id and top.f_code.co_filename.startswith(_TORCH_FOLDERS)):
                    continue
                how = How.INSIDE_TORCH
                used = thread_cpu_seconds([native_id]).get(native_id, 0.0)
            place = self._places[ident] = id(caller.f_code), caller.f_lasti, used
            earlier = before.get(ident)
            if earlier and earlier[:2] == place[:2] and used - earlier[2] < _MAX_ASLEEP_SECONDS:
                found.append(WaitingThread(str(ident), how, top))
        return found
