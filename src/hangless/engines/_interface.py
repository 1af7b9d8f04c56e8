"""What a group needs of an engine. The native communicator and the wrapping one both fit."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hangless import _native

if TYPE_CHECKING:
    from hangless._native import CallOptions, CallSpec, Sizes, View


class CommContext(NamedTuple):
    """A rank's place in a group, and where its calls are recorded."""

    rank: int
    size: int
    ledger: _native.Ledger
    lock: threading.RLock
    """The ledger's, which also guards the group."""
    group: int
    alarm_fd: int
    completion_fd: int
    sites_must_agree: bool


class Op(Protocol):
    """One call. `_native.pyi` describes the members."""

    state: int
    id: int
    seq: int
    kind: int
    peer: int
    mismatch: bool
    kept: Any

    def wait(self, duration: int = -1, counted: bool = True, /) -> int: ...
    def poll(self) -> int: ...
    def notify(self) -> bool: ...
    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]: ...
    def received(self) -> bytearray: ...


class Comm(Protocol):
    """One rank's end of a group."""

    verdict: bytes | None
    departed: int
    alarmed: bool
    stopped: bool
    out_of_memory: bool
    issued: int
    completed: int

    def pending(self) -> Sequence[Op]: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...
    def depart(self, rank: int, /) -> None: ...
    def latch(self, verdict: bytes, /) -> None: ...


class MemoryComm(Comm, Protocol):
    """One that moves this process's own memory."""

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
    ) -> Op: ...
