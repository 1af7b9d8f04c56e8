"""What a rank and its keeper tell each other.

The *keeper* owns the memory for the snapshots of one host's ranks, two *slots* for each. Under `hangless run`
it is part of the launcher, so the memory outlives the ranks.

Snapshots are taken in *rounds*. The keeper sends each rank a `Plan`, which lends it one slot. The rank fills
that slot once, and answers with `Taken`. When all ranks of the job have answered with the same step, the
snapshot is *committed*, and the next plan lends the other slot. Otherwise it lends the same slot again.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
import time
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from hangless import _native
from hangless.system._addresses import local_address

KEEPER_VARIABLE = "_HANGLESS_KEEPER"
"""Holds the secret that names the socket of the launcher's keeper."""
STORE_PREFIX_VARIABLE = "_HANGLESS_STORE_PREFIX"
"""Begins a restarted attempt's keys in the launcher's store. `c10d/_autoload.py` has this name too."""


class UnusableSnapshotError(ValueError):
    """The snapshot to go on from is damaged, or belongs to another job. A restart would not help."""


def keeper_address(secret: str) -> str:
    return local_address(secret, "keeper")


class Hello(Struct, frozen=True, tag="hello"):
    """A rank has reached `steps`."""

    rank: int
    folder: bytes | None
    """The option `snapshot_dir`, as an absolute path."""
    every: int | None
    """The option `snapshot_every`."""
    imports: str = ""
    """What a warm start needs to know. See `warm/_imports.py`."""
    had_error: bool = False
    """The program has got over a verdict before its loop."""


class Reserve(Struct, frozen=True, tag="reserve"):
    """A rank asks whether the host has room for snapshots of this size. It gets `Reserved` or `Stop`."""

    size: int


class Taken(Struct, frozen=True, tag="taken"):
    """A rank's answer to a plan."""

    step: int
    """The first step that a loop which goes on from this snapshot runs."""
    size: int
    """The bytes written to the slot. 0 says that the snapshot is not valid."""
    cost: float
    """The seconds for which the snapshot held the loop up."""
    step_time: float
    """The mean seconds of a step since the snapshot before."""
    is_last: bool = False
    """The loop has ended, so this answer stands for all later rounds too."""
    is_over: bool = False
    """The loop was left by `break`, so no step is to be run after this snapshot."""


class GaveUp(Struct, frozen=True, tag="gave up"):
    """A rank cannot get the memory for its snapshots."""

    reason: str


class Refused(Struct, frozen=True, tag="refused"):
    """The snapshot to go on from cannot be used. Either side may find that."""

    reason: str


class Start(Struct, frozen=True):
    """The snapshot from which a rank goes on. It is in one of its slots, or else in a file."""

    step: int
    size: int
    is_over: bool = False
    slot: int = 0
    path: bytes | None = None
    crc32: int = 0
    """Of the file."""


class Welcome(Struct, frozen=True, tag="welcome"):
    """The answer to `Hello`. It comes with the descriptors of the rank's `Progress` and of its two slots."""

    start: Start | None


class Plan(Struct, frozen=True, tag="plan"):
    """Lends a slot for one snapshot, which is due before this step or as soon after as may be."""

    slot: int
    step: int
    overdue_after: float = math.inf
    """The seconds from the last snapshot at which this one is due anyway. The steps may have slowed down."""


class Reserved(Struct, frozen=True, tag="reserved"):
    """There is room."""


class Stop(Struct, frozen=True, tag="stop"):
    """No more snapshots are wanted. As the answer to `Hello`, it says that the rank has had a loop."""


FromRank: TypeAlias = Hello | Reserve | Taken | GaveUp | Refused
FromKeeper: TypeAlias = Welcome | Plan | Reserved | Stop | Refused


class Position(NamedTuple):
    """The step that a rank is in, and when it began that step on the monotonic clock."""

    step: int
    began_at: float
    has_ended: bool
    """The loop is over, and `step` is where it ended."""


class Progress:
    """A rank's `Position` in shared memory, so that a step costs no message."""

    _FORMAT = struct.Struct("qd?")

    def __init__(self, fd: int | None = None) -> None:
        """Maps the record behind `fd`, which it takes over, or else makes a new one."""
        self.fd = _native.memfd("hangless-progress") if fd is None else fd
        os.ftruncate(self.fd, self._FORMAT.size)
        self._memory = mmap.mmap(self.fd, self._FORMAT.size)

    def write(self, step: int, *, has_ended: bool = False) -> None:
        # Not `pack_into`, which first clears the record: the reader would see step 0.
        self._memory[:] = self._FORMAT.pack(step, time.monotonic(), has_ended)

    def read(self) -> Position:
        return Position(*self._FORMAT.unpack(self._memory[:]))

    def close_descriptor(self) -> None:
        """The record stays readable and writable."""
        os.close(self.fd)
