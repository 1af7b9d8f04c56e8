"""A call on a CUDA stream, and the means by which its start and its end can be seen."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from hangless._native import StreamCallFields
from hangless.engines._tracked import Call, CallMetadata
from hangless.record import _layout as layout
from hangless.record._layout import PENDING

# The bytes sent to each rank, and those expected from each.
Sizes: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
Launch: TypeAlias = "tuple[StreamCall, ...]"
"""The calls that are handed to the backend together: one, or those of a batch."""


class CudaCallInfo(NamedTuple):
    """What is known of a CUDA call's arguments. The native module reads the fields by position."""

    metadata: CallMetadata
    agreed: int
    """A hash of what must be equal on all ranks."""
    sizes: Callable[[], Sizes] | None = None
    """Works out the sizes for each rank, which few calls are ever asked for."""


_ALWAYS_HELD = threading.Lock()
_ALWAYS_HELD.acquire()


class StreamCall(StreamCallFields, Call):
    """A call that is enqueued on a CUDA stream. The fields that every call uses are native."""

    info: CudaCallInfo
    blocker: StreamCall | None
    ahead: Launch | None
    running = _ALWAYS_HELD
    """Nothing wakes a thread that waits for the call. It has to poll anyway."""
    flags = 0
    """Those that `flag_from_here` has given its record."""
    blocked_by = 0
    """The id of the running call that its record says it is queued behind."""
    started_at = 0.0
    """When it was first seen to have started, or 0."""

    @property
    def count(self) -> int:
        """How many of its group's collectives it stands for, if it is one."""
        return 1 + len(self.earlier or ())

    def sizes(self) -> Sizes:
        return self.info.sizes() if self.info.sizes else ((), ())

    def handle(self) -> Any:
        """The backend's handle, unless there is none or the program has dropped it."""
        return self.work or (self.weak_work and self.weak_work())

    def next_ahead(self) -> StreamCall | None:
        """The call just before it on the backend's stream, unless that has ended."""
        ahead = self.ahead
        return ahead[-1] if ahead and ahead[-1].state == PENDING else None

    def with_those_ahead(self) -> Iterator[StreamCall]:
        """This call, and then the pending ones before it on the backend's stream, from the nearest on.

        Whoever needs this call to end needs them all to.
        """
        yield self
        ahead = self.ahead
        while ahead and ahead[-1].state == PENDING:
            yield from ahead
            ahead = ahead[-1].ahead

    def flag_from_here(self, flag: int) -> None:
        """Flags the records of this call and of those ahead of it."""
        for call in self.with_those_ahead():
            if call.flags & flag:  # Then so have the rest.
                break
            call.flags |= flag
            call.entry.flag(flag)

    def poll(self) -> int:
        if self.state == PENDING:
            self.flag_from_here(layout.POLLED)
        return self.state
