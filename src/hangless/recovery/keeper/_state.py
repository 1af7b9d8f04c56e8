"""What the threads of one keeper share: its ranks' answers in the current round, under one lock."""

from __future__ import annotations

import contextlib
import math
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from hangless.recovery._messages import Plan, Position, Progress, Stop, Taken
from hangless.recovery.keeper._disk import Share
from hangless.recovery.keeper._slots import Slots, SnapshotId
from hangless.system import _unix_socket as unix_socket
from hangless.system._background import CancelledError


@dataclass
class Client:
    """A rank that has reached `steps`."""

    connection: socket.socket
    progress: Progress
    slot: int = 0
    """The slot that it has been lent in this round."""
    taken: Taken | None = None
    reserved: int = 0
    """The size of a snapshot, as it has announced it."""


class KeeperState:
    """A keeper's ranks and their round. A method that needs the lock takes it, and the lock is reentrant."""

    def __init__(self, share: Share, slots: Slots) -> None:
        self.lock = threading.Condition()
        self.clients: dict[int, Client] = {}
        self.committed: SnapshotId | None = None
        """The newest snapshot that all ranks are known to have in memory."""
        self.every: int | None = None
        self.wants_stop = False
        self._share = share
        self._slots = slots
        self._lineage = ""
        self._attempt = ""
        self._closed = threading.Event()

    def sleep(self, seconds: float) -> None:
        """Raises CancelledError once the keeper is closed."""
        if self._closed.wait(seconds):
            raise CancelledError

    @contextlib.contextmanager
    def while_open(self) -> Iterator[None]:
        """Holds the lock, or raises CancelledError. The slots may belong to the next attempt by then."""
        with self.lock:
            if self._closed.is_set():
                raise CancelledError
            yield

    def close(self) -> None:
        with self.lock:
            self._closed.set()
            self.lock.notify_all()

    def set_lineage(self, lineage: str) -> None:
        with self.lock:
            self._lineage = lineage

    def name_attempt(self, attempt: str) -> None:
        """Until the keepers have met, the snapshots that the ranks have taken cannot be named."""
        with self.while_open():
            self._attempt = attempt
            for rank in self.clients:
                self._mark(rank)

    def snapshot_at(self, step: int, is_over: bool) -> SnapshotId:
        return SnapshotId(step, is_over, self._lineage or self._attempt, self._attempt)

    def note_taken(self, rank: int, taken: Taken) -> None:
        with self.while_open():
            self.clients[rank].taken = taken
            self._mark(rank)
            self.lock.notify_all()

    def _mark(self, rank: int) -> None:
        client = self.clients[rank]
        if self._attempt and (taken := client.taken) and taken.size:
            self._slots.mark(rank, client.slot, self.snapshot_at(taken.step, taken.is_over), taken.size)

    def await_answers(self) -> list[Taken] | None:
        """Waits until all ranks of this host have answered their plans. None if snapshots are to stop."""
        while True:
            with self.while_open():
                answers = [client.taken for client in self.clients.values() if client.taken]
                if self.wants_stop:
                    return None
                if len(answers) == len(self._share.ranks):
                    return answers
                self.lock.wait()

    def commit(self, snapshot: SnapshotId) -> None:
        """Notes that all ranks have this snapshot, and forgets the one before it."""
        with self.while_open():
            self.committed = snapshot
            if not snapshot.is_over:  # Such a one never goes to disk, so the one before is still needed.
                for rank in self._share.ranks:
                    self._slots.vacate(rank, snapshot)

    def lend(self, rank: int, step: int, overdue_after: float = math.inf) -> None:
        """Begins the next round for one rank. The answer of a rank whose loop has ended stands."""
        with self.while_open():
            client = self.clients[rank]
            if not (client.taken and client.taken.is_last):
                client.taken = None
                client.slot = self._slots.vacate(rank, self.committed)
                unix_socket.send(client.connection, Plan(client.slot, step, overdue_after))

    def stop_snapshots(self) -> None:
        with self.while_open():
            self.wants_stop = True
            for client in self.clients.values():
                unix_socket.send(client.connection, Stop())
            self.lock.notify_all()

    def positions(self) -> dict[int, Position]:
        with self.lock:
            return {rank: client.progress.read() for rank, client in self.clients.items()}
