"""Bytes between ranks, as sends and receives of a torch backend.

Only staging memory is ever handed to a receive, because the backend cannot be made to stop writing.
Its collectives are not used: on Gloo they lack ops and dtypes, would need a copy of each whole tensor,
and end the process when sizes differ.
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
from hangless.compat._backends import never_destroy
from hangless.engines._tracked import error_summary
from hangless.engines.multihost._spans import Span, Staging

COLLECTIVES, PACKETS, BULK, _UNUSED = range(4)
# When a wait runs out, Gloo closes all its connections. Deadlines are ours to keep.
_NO_TIMEOUT = timedelta(days=20_000)
_MOMENT = timedelta(milliseconds=1)


class TransportError(Exception):
    pass


class Transfer:
    __slots__ = ("peer", "work")

    def __init__(self, peer: int, work: Any) -> None:
        self.peer, self.work = peer, work


class Transport:
    def __init__(self, rank: int, members: tuple[int, ...]) -> None:
        self.rank, self.members = rank, members
        self._backend: Any = None
        self._sockets: set[tuple[int, int]] = set()
        self._is_cut = False
        self._greetings = Staging()
        self._under_way: set[Transfer] = set()  # To drop one while the connection is open is an error.

    def attach(self, backend: Any, sockets: set[tuple[int, int]]) -> None:
        """`sockets` has the descriptor and inode of the backend's connections."""
        self._backend, self._sockets = backend, sockets
        if self._is_cut:
            self._close_connections(backend)

    def check_open(self) -> None:
        if self._is_cut:
            raise TransportError("the group was stopped")

    def send(self, peer: int, span: Span, tag: int = COLLECTIVES) -> Transfer:
        return self._post("send", peer, span, tag)

    def receive(self, peer: int, span: Span, tag: int = COLLECTIVES) -> Transfer:
        """The span may be longer than the message."""
        return self._post("recv", peer, span, tag)

    def _post(self, method: str, peer: int, span: Span, tag: int) -> Transfer:
        tensor = torch.frombuffer(_native.memory(*span.pieces[0]), dtype=torch.uint8)
        backend = self._backend
        self.check_open()
        try:
            transfer = Transfer(peer, getattr(backend, method)([tensor], peer, tag))
        except RuntimeError as error:
            raise self._failure(peer, error) from None
        self._under_way.add(transfer)
        return transfer

    def wait(self, *transfers: Transfer) -> None:
        for transfer in transfers:
            try:
                transfer.work.wait(_NO_TIMEOUT)
            except RuntimeError as error:
                raise self._failure(transfer.peer, error) from None
            self._under_way.discard(transfer)

    def _failure(self, peer: int, error: Exception) -> TransportError:
        return TransportError(f"the connection to rank {self.members[peer]} failed: {error_summary(error)}")

    def meet(self) -> None:
        """Returns once all ranks are here."""
        size, room = len(self.members), self._greetings
        for step in range((size - 1).bit_length()):
            receive = self.receive((self.rank + (1 << step)) % size, room.take("inward", 1))
            self.wait(self.send((self.rank - (1 << step)) % size, room.take("outward", 1)), receive)

    def flush(self, deadline: float) -> None:
        """A send is done once the kernel has its bytes, and closing the connection may discard those."""
        for fd, inode in self._sockets:
            with contextlib.suppress(OSError):
                while os.fstat(fd).st_ino == inode and any(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4))):
                    if time.monotonic() > deadline:
                        return
                    time.sleep(_MOMENT.total_seconds())

    def cut(self) -> None:
        """Closes all connections, which fails the waits on both ends. Gloo's own `abort` does nothing.

        A receive that is half read is not failed, and keeps its thread for good.
        """
        was_cut, self._is_cut = self._is_cut, True
        if not was_cut and (backend := self._backend) is not None:
            self._close_connections(backend)

    def _close_connections(self, backend: Any) -> None:
        byte = torch.empty(1, dtype=torch.uint8, device="cpu")
        for peer in range(len(self.members)):
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    backend.recv([byte], peer, _UNUSED).wait(_MOMENT)

    def close(self) -> None:
        self._under_way.clear()
        self._backend = None

    def close_after_fork(self) -> None:
        """A child's copy of a connection would hide its parent's death from the peers."""
        never_destroy(self)
        if len(self._sockets) == len(self.members) - 1:  # Otherwise some are the program's own.
            with contextlib.suppress(OSError), open(os.devnull) as nothing:
                for fd, inode in self._sockets:
                    with contextlib.suppress(OSError):
                        if os.fstat(fd).st_ino == inode:
                            os.dup2(nothing.fileno(), fd, inheritable=False)
