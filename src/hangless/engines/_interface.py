"""What a group needs of an engine. `_native.Comm` and the subclasses of `TrackedComm` both provide it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hangless import _native

if TYPE_CHECKING:
    from hangless._native import CallOptions, CallSpec, Sizes, View


class CommContext(NamedTuple):
    """What a communicator is told when it opens: who it is, where to record calls, and whom to wake."""

    rank: int
    """This rank's number within the group."""
    size: int
    ledger: _native.Ledger
    lock: threading.RLock
    """The job lock, which guards the ledger and the group."""
    group: int
    """The number that the ledger's records give this group."""
    alarm_fd: int
    """An eventfd that wakes the watchdog."""
    completion_fd: int
    """An eventfd that is written when a call that has a future ends."""
    sites_must_agree: bool
    """Whether a collective that the ranks call from different lines is a mismatch, or only a warning."""


class Op(Protocol):
    """One collective, send or receive that has been issued."""

    state: int
    """`PENDING`, then `DONE` or `FAILED`. A call on a group that has failed is `FAILED` from the start."""
    id: int
    """Identifies its record among all of this rank's calls."""
    seq: int
    """Its number in the group, from 1. Collectives are counted apart from sends and receives."""
    kind: int
    peer: int
    """The root or the other rank. For a finished receive from any rank, the sender."""
    mismatch: bool
    """Whether it was found to disagree with another rank's call."""
    kept: Any
    """Whatever keeps the call's memory alive until it ends."""

    def wait(self, duration: int = -1, counted: bool = True, /) -> int:
        """Waits for up to `duration` nanoseconds, or without limit if that is negative. Returns the state.

        With `counted`, the record shows that a thread waits for the call. If a signal handler raises, the
        communicator is stopped first.
        """

    def poll(self) -> int:
        """Returns the state, and records that the program has asked for it."""

    def notify(self) -> bool:
        """Asks for a write to `completion_fd` when the call ends. Returns False if it has ended already."""

    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The bytes that it sends to each rank, and those that it expects from each."""

    def received(self) -> bytearray:
        """All ranks' entries of a finished sparse all-reduce. They can be taken only once."""


class Comm(Protocol):
    """A communicator: one rank's end of a group."""

    verdict: bytes | None
    """The encoded verdict that was latched first."""
    departed: int
    """A bit for each rank that has left the group or died."""
    alarmed: bool
    """Whether a pending call needs a verdict, for example because it has timed out."""
    stopped: bool
    out_of_memory: bool
    """Whether it stopped because an allocation failed."""
    issued: int
    """The `seq` of the last collective that was issued."""
    completed: int
    """The `seq` of the last collective that succeeded."""

    def pending(self) -> Sequence[Op]:
        """The calls that have not ended, oldest first."""

    def stop(self) -> None:
        """Fails every pending and later call of this rank."""

    def close(self) -> None:
        """Stops the communicator and releases what it holds."""

    def depart(self, rank: int, /) -> None:
        """Notes that a rank has left or died, so that a call which waits for it wakes the watchdog."""

    def latch(self, verdict: bytes, /) -> None:
        """Makes this the group's verdict, unless another came first."""


class MemoryComm(Comm, Protocol):
    """A communicator for CPU memory, which it is given as addresses."""

    def issue(
        self,
        options: CallOptions,
        spec: CallSpec,
        input: View,
        output: View,
        kept: object,
        send_sizes: Sizes = None,
        receive_sizes: Sizes = None,
        /,
    ) -> Op:
        """Records and starts a call, and waits for it if `options` says so. `_native.pyi` has the types."""
