"""A call on a CUDA stream, and the means by which its start and its end can be seen."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from hangless.engines._tracked import Call, CallMetadata, TrackedComm
from hangless.record import _layout as layout
from hangless.record._layout import FAILED, PENDING, RECV, SEND

# The bytes sent to each rank, and those expected from each.
Sizes: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]


class CudaCallInfo(NamedTuple):
    """What is known of a CUDA call's arguments."""

    metadata: CallMetadata
    agreed: int
    """A hash of what must be equal on all ranks."""
    sizes: Callable[[], Sizes] | None = None
    """Works out the sizes for each rank, which few calls are ever asked for."""


_MESSAGES = frozenset({SEND, RECV})
_ALWAYS_HELD = threading.Lock()
_ALWAYS_HELD.acquire()


class StreamCall(Call):
    """A call that is enqueued on a CUDA stream."""

    # What every call uses. Python reads a slot several times faster than a default on the class.
    __slots__ = (
        *("comm", "info", "metadata", "kind", "peer", "is_message", "site", "timeout", "state", "earlier"),
        *("entry", "seq", "digest_before", "stream", "start", "end", "work", "weak_work", "outcome"),
        *("blocker", "ahead", "is_ordered", "is_internal", "owns_events"),
    )

    # These are set when it gets its record.
    digest_before: int
    """The group's digest without this call, in case that the call is withdrawn."""
    stream: Any
    """The stream that was current when it was launched."""
    start: Any
    """An event that completes when that stream reaches the call."""
    blocker: StreamCall | None
    """The last call that its stream was made to wait for before this one."""
    is_ordered: bool
    """Whether one of the program's streams waits for it."""
    is_internal: bool
    """Whether the backend runs it on a stream of its own."""

    running = _ALWAYS_HELD
    """Nothing wakes a thread that waits for the call. It has to poll anyway."""
    flags = 0
    """Those that `flag_from_here` has given its record."""
    blocked_by = 0
    """The id of the running call that its record says it is queued behind."""
    started_at = 0.0
    """When it was first seen to have started, or 0."""

    def __init__(self, comm: TrackedComm, info: CudaCallInfo, site: int, timeout: int) -> None:
        self.comm = comm
        self.info = info
        self.metadata = metadata = info[0]
        self.kind = kind = metadata[0]
        self.peer = metadata[5]
        self.is_message = kind in _MESSAGES
        self.site = site
        self.timeout = timeout
        self.state = FAILED  # Until the communicator has accepted it.
        self.seq = 0
        self.earlier: Sequence[CudaCallInfo] = ()
        """For the last collective of a replayed graph, the group's others there. They get no records."""
        self.owns_events = True
        """False if it shares its events with the other calls of a batch."""
        self.end: Any = None
        """An event behind the call, on a stream that waits for it."""
        self.work: Any = None
        """The backend's handle, until a stream waits for the call. It keeps the call's outputs alive."""
        self.weak_work: Callable[[], Any] | None = None
        """From then on, a weak reference to that handle."""
        self.outcome: Any = None
        """From then on, a future that holds no tensor. The backend completes it, but only after a delay."""
        self.ahead: Sequence[StreamCall] = ()
        """The calls of the launch before it on a stream of the backend's. It cannot start until they end."""

    @property
    def id(self) -> int:  # type: ignore[override]
        return self.entry.id if self.seq else 0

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
