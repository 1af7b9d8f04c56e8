"""Carries bytes between ranks, as the sends and receives of a Gloo backend.

Only staging memory is ever handed to a receive, because Gloo cannot be made to stop writing. Its
collectives are not used: they lack ops and dtypes, would need a copy of each whole tensor, and end the
process when sizes differ.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import termios
import time
from datetime import timedelta
from typing import Any

import torch

from hangless import _native
from hangless.compat._backends import interrupt_transfer, never_destroy
from hangless.engines._tracked import error_summary
from hangless.engines.multihost._spans import Span, Staging

# Gloo's tags. Transfers between two ranks match in order within a tag, so each stream of them has its own.
COLLECTIVES = 0
PACKETS = 1  # The packets of `_p2p.py`.
BULK = 2  # The data that is too large to go inside such a packet.
_UNUSED = 3  # Nothing is ever sent with this one.

# When one of its waits times out, Gloo closes all its connections. So we keep the deadlines ourselves...
_NO_TIMEOUT = timedelta(days=20_000)
# ...except to close them on purpose, with a receive that times out at once.
_DISCONNECT_TIMEOUT = timedelta(milliseconds=1)
# How often `flush` asks the kernel whether the peers have all the bytes. No event announces that.
_FLUSH_POLL_INTERVAL = 0.001
_STOPPED = "the group was stopped"


class TransportError(Exception):
    """A connection could not be made, has failed, or was closed because the group was stopped."""


class Transfer:
    """A send or a receive that has been posted to Gloo."""

    __slots__ = ("peer", "work")

    def __init__(self, peer: int, work: Any) -> None:
        self.peer = peer
        self.work = work


class Transport:
    """This rank's connections to the other ranks of one group."""

    def __init__(self, rank: int, members: tuple[int, ...]) -> None:
        """`rank` and every peer are numbers within the group. `members` has the global ranks."""
        self.rank = rank
        self.members = members
        self._backend: Any = None
        self._sockets: set[tuple[int, int]] = set()
        self._is_disconnected = False
        self._has_closed_connections = False
        self._barrier_staging = Staging()
        # Keeps each transfer alive until it is done: to drop one while its connection is open is an error.
        self._in_flight: set[Transfer] = set()

    def attach(self, backend: Any, sockets: set[tuple[int, int]]) -> None:
        """Takes over a connected backend. `sockets` has the descriptor and inode of each connection."""
        # `disconnect` may run on another thread. Each stores before it reads the other's field, so that
        # at least one of the two closes the connections.
        self._backend = backend
        self._sockets = sockets
        if self._is_disconnected:
            self._close_connections(backend)

    def check_open(self) -> None:
        if self._is_disconnected:
            raise TransportError(_STOPPED)

    def send(self, peer: int, span: Span, tag: int = COLLECTIVES) -> Transfer:
        """Posts a send of a contiguous span."""
        return self._post("send", peer, span, tag)

    def receive(self, peer: int, span: Span, tag: int = COLLECTIVES) -> Transfer:
        """Posts a receive into a contiguous span of staging memory, which may be longer than the message."""
        return self._post("recv", peer, span, tag)

    def _post(self, method: str, peer: int, span: Span, tag: int) -> Transfer:
        tensor = torch.frombuffer(_native.memory(*span.pieces[0]), dtype=torch.uint8)
        backend = self._backend  # Before the check: `close` drops it, but only after `disconnect`.
        self.check_open()
        try:
            transfer = Transfer(peer, getattr(backend, method)([tensor], peer, tag))
        except RuntimeError as error:
            raise self._failure(peer, error) from None
        self._in_flight.add(transfer)
        if self._has_closed_connections:  # They were closed meanwhile, perhaps before the line above.
            interrupt_transfer(transfer.work)
        return transfer

    def wait(self, *transfers: Transfer) -> None:
        """Blocks until the transfers are done. It may never return, so only our own threads call it."""
        for transfer in transfers:
            try:
                is_done = transfer.work.wait(_NO_TIMEOUT)
            except RuntimeError as error:
                raise self._failure(transfer.peer, error) from None
            if not is_done:
                raise TransportError(_STOPPED)
            self._in_flight.discard(transfer)

    def _failure(self, peer: int, error: Exception) -> TransportError:
        return TransportError(f"the connection to rank {self.members[peer]} failed: {error_summary(error)}")

    def barrier(self) -> None:
        """A barrier. In each of log2(ranks) rounds, a rank sends one byte twice as far as in the last."""
        size = len(self.members)
        staging = self._barrier_staging
        for step in range((size - 1).bit_length()):
            distance = 1 << step
            receive = self.receive((self.rank + distance) % size, staging.buffer("inward", 1))
            send = self.send((self.rank - distance) % size, staging.buffer("outward", 1))
            self.wait(send, receive)

    def flush(self, deadline: float) -> None:
        """Waits, until the deadline at most, for the peers to have all that was sent.

        A send is done once the kernel has its bytes, and closing the connection may discard those.
        """
        for fd, inode in self._sockets:
            with contextlib.suppress(OSError):
                while _is_still_open(fd, inode) and _has_queued_output(fd):
                    if time.monotonic() > deadline:
                        return
                    time.sleep(_FLUSH_POLL_INTERVAL)

    def disconnect(self) -> None:
        """Closes all connections, and fails this rank's waits. The `abort` of Gloo's backend does nothing."""
        self._is_disconnected = True
        backend = self._backend  # After the store above; see `attach`.
        if backend is not None:
            self._close_connections(backend)

    def _close_connections(self, backend: Any) -> None:
        """It may run again, and then finishes what Ctrl-C has cut short."""
        byte = torch.empty(1, dtype=torch.uint8, device="cpu")
        for peer in range(len(self.members)):
            if peer != self.rank and not self._has_closed_connections:
                with contextlib.suppress(RuntimeError):
                    backend.recv([byte], peer, _UNUSED).wait(_DISCONNECT_TIMEOUT)
        # Gloo has now failed the transfers that it had not begun. It forgets a send that it was writing or
        # could not write, and a receive that it was reading. Those are ended only now that it is done with
        # their memory.
        self._has_closed_connections = True  # Before the copy; `_post` does the two in the other order.
        for transfer in self._in_flight.copy():
            interrupt_transfer(transfer.work)

    def close(self) -> None:
        """Lets go of the backend, after `disconnect`."""
        self._in_flight.clear()
        self._backend = None

    def close_after_fork(self) -> None:
        """Closes a forked child's copies of the connections, which would hide its parent's death."""
        never_destroy(self)
        if len(self._sockets) != len(self.members) - 1:
            return  # The list is not exactly Gloo's connections, so some may be the program's own.
        with contextlib.suppress(OSError), open(os.devnull) as nothing:
            for fd, inode in self._sockets:
                with contextlib.suppress(OSError):
                    if _is_still_open(fd, inode):
                        # Gloo still has the number, so it must not be given to another file.
                        os.dup2(nothing.fileno(), fd, inheritable=False)


def _is_still_open(fd: int, inode: int) -> bool:
    """Whether the descriptor is still that socket. Gloo may have closed it, and the number been reused."""
    return os.fstat(fd).st_ino == inode


def _has_queued_output(fd: int) -> bool:
    """Whether the socket has bytes that the peer has not acknowledged."""
    return any(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)))
