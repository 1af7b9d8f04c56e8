"""Keeps our threads out of a user's tensors once their call has failed."""

from __future__ import annotations

import threading


class StoppedError(Exception):
    """The group was stopped under a thread that moves its calls."""


class _Released:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def __enter__(self) -> None:
        self._gate.lock.release()

    def __exit__(self, *_: object) -> None:
        self._gate.lock.acquire()
        if self._gate.is_shut:
            raise StoppedError


class Gate:
    """A thread uses a user's memory only inside it. In there it takes no lock and waits for nothing."""

    def __init__(self) -> None:
        self.lock, self.is_shut = threading.Lock(), False

    def __enter__(self) -> None:
        self.lock.acquire()
        if self.is_shut:
            self.lock.release()
            raise StoppedError

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def released(self) -> _Released:
        """Steps out, to wait."""
        return _Released(self)

    def shut(self) -> None:
        """Returns once nobody is inside."""
        self.is_shut = True
        with self.lock:
            pass
