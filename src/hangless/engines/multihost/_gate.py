"""Keeps the engine's threads out of a user's tensors once their call has failed."""

from __future__ import annotations

import threading


class StoppedError(Exception):
    """Ends a thread that moves calls, once its group has been stopped."""


class _Released:
    """The context manager of `Gate.released`."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def __enter__(self) -> None:
        self._gate.lock.release()

    def __exit__(self, *_: object) -> None:
        self._gate.lock.acquire()  # Even if it is shut: the enclosing `with gate` releases the lock.
        if self._gate.is_shut:
            raise StoppedError


class Gate:
    """A lock that a thread holds while it uses a user's memory, and that can be shut for good.

    A thread inside it never takes the job lock and waits for no peer, because `shut` waits for that thread
    with the job lock held. Entering a gate that is shut raises `StoppedError`.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_shut = False

    def __enter__(self) -> None:
        self.lock.acquire()
        if self.is_shut:
            self.lock.release()
            raise StoppedError

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def released(self) -> _Released:
        """Leaves the gate for a block that waits. Coming back raises `StoppedError` if it has been shut."""
        return _Released(self)

    def shut(self) -> None:
        """Lets no thread in again, and returns once none is inside."""
        self.is_shut = True  # First, so that whoever gets the lock next stops.
        # Wait for the thread that is copying now. Then the caller may reuse its tensors.
        with self.lock:
            pass
