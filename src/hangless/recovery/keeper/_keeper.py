"""The keeper of one attempt on one host: it answers the ranks, and starts the meeting and the rounds."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hangless.recovery._messages import (
    FromRank,
    GaveUp,
    Hello,
    Position,
    Progress,
    Refused,
    Reserve,
    Reserved,
    Start,
    Stop,
    Taken,
    UnusableSnapshotError,
    Welcome,
)
from hangless.recovery.keeper._disk import DiskWriter, Share
from hangless.recovery.keeper._folder import Saved, SnapshotFolder
from hangless.recovery.keeper._hosts import Sleep
from hangless.recovery.keeper._meeting import Meeting, Member, Site, newest_whole
from hangless.recovery.keeper._ranks import RankServer
from hangless.recovery.keeper._room import lack_of_room
from hangless.recovery.keeper._rounds import Rounds
from hangless.recovery.keeper._slots import Slots
from hangless.recovery.keeper._state import Client, KeeperState
from hangless.system import _unix_socket as unix_socket
from hangless.system._background import CancelledError
from hangless.system._threads import start_thread

# After this, `close` leaves the thread of the rounds behind. It has ended by then, unless the store is lost.
_JOIN_TIMEOUT = 0.25
# With a folder, ranks wait this long to hear that all hosts have found the same snapshot in it. A longer wait
# would hide a rank that hangs, since it is no collective call. They then begin, and may be refused later.
_COMPARISON_TIMEOUT = 4.0


class OutOfReachError(Exception):
    """A host could not fetch its ranks' snapshot. Another meeting may succeed."""


@dataclass
class Storage:
    """What lasts from one attempt's keeper to the next."""

    notify: Callable[[str], None]
    """Prints a line. Any thread may call it."""
    record: Callable[[str], None] = lambda warning: None
    """Publishes a warning as an event. Any thread may call it."""
    slots: Slots = field(default_factory=Slots)
    share: Share | None = None
    """Whose snapshots are in the slots, apart from the mirrored ones."""
    disk: DiskWriter = field(init=False)

    def __post_init__(self) -> None:
        self.disk = DiskWriter(self.slots, self.notify, self.warn)

    def warn(self, warning: str) -> None:
        self.notify(warning)
        self.record(warning)


class Keeper:
    """One attempt's keeper on this host. Until a rank reaches `steps`, it only listens."""

    def __init__(self, site: Site, storage: Storage, announce: Callable[[str], None]) -> None:
        """`announce` prints where the job goes on from."""
        self.site = site
        self.hellos: list[Hello] = []
        self.refusal = ""
        """Why the snapshot to go on from cannot be used, if so."""
        self.start_step: int | None = None
        """Known once a rank has been welcomed."""
        self.has_met = threading.Event()
        self.has_finished = threading.Event()
        """Set when no more rounds will come."""
        self._storage = storage
        self._announce = announce
        self._state = KeeperState(site.share, storage.slots)
        self._meeting = Meeting(site, storage.slots, self._state.while_open)
        self._saved: Saved | None = None
        self._ranks: dict[socket.socket, int] = {}
        self._is_closed = False
        self._has_compared = threading.Event()
        self._rounds: threading.Thread | None = None
        self._server = RankServer(self._handle)

    @property
    def secret(self) -> str:
        """What a rank needs to connect."""
        return self._server.secret

    @property
    def hang_ups(self) -> socket.socket:
        """Becomes readable when a rank leaves its loop, which is the first sign of most faults."""
        return self._server.hang_ups

    @property
    def members(self) -> list[Member]:
        return self._meeting.members

    @property
    def start_in_memory(self) -> tuple[int, bool] | None:
        """After `meet_to_restart`: the step of the snapshot that it chose, and whether the loop is over."""
        snapshot = self._state.committed
        return (snapshot.step, snapshot.is_over) if snapshot else None

    def positions(self) -> dict[int, Position]:
        """Where each rank is that has reached `steps`. It can still be read after `close`."""
        return self._state.positions()

    # The meeting

    def meet_to_restart(self, sleep: Sleep) -> None:
        """Chooses the snapshot to go on from, and brings it here. The ranks are started afterwards."""
        try:
            self._meet(sleep, is_restart=True)
        finally:
            self._meeting.hang_up()  # The rounds have another thread.

    def _meet(self, sleep: Sleep, *, is_restart: bool) -> None:
        storage = self._storage
        share = self.site.share
        # A new launcher holds only what it has fetched, in a meeting that was given up, for this world size.
        self._meeting.hold(sleep, (storage.share or share).world_size, is_restart=is_restart)
        if is_restart and (whole := newest_whole(self.members)):
            snapshot, world_size = whole
            if world_size != share.world_size:
                raise UnusableSnapshotError(
                    f"the snapshot of step {snapshot.step} belongs to a world size of {world_size}, "
                    f"and the job's is now {share.world_size}"
                )
            if problems := self._meeting.collect(snapshot, sleep):
                # To go on without it would overwrite the only copies.
                raise OutOfReachError(f"the snapshot of step {snapshot.step} is out of reach: {problems[0]}")
            self._state.committed = snapshot
            self._state.set_lineage(snapshot.lineage)
        with self._state.while_open():
            mirrored = self._meeting.mirrored.ranks if self._meeting.has_mirror else ()
            storage.slots.drop_all_but({*share.ranks, *mirrored})
            storage.share = share
            self._state.name_attempt(self.members[0].token)
        self.has_met.set()

    def _run_rounds(self) -> None:
        try:
            if not self.has_met.is_set():
                self._meet(self._state.sleep, is_restart=False)
            self._compare_starts()
            if not self.refusal:
                Rounds(self.site, self._state, self._meeting, self._storage.disk, self._storage.warn).run()
        except CancelledError:
            pass
        except (OSError, RuntimeError) as error:  # Torch's errors for a lost store are the latter.
            with contextlib.suppress(CancelledError):
                self._state.stop_snapshots()
                reason = str(error).partition("\n")[0]
                self._storage.warn(
                    f"no more snapshots are taken, since the hosts cannot agree on any: {reason}"
                )
        finally:
            self._meeting.hang_up()
            self._has_compared.set()
            self.has_finished.set()

    def _compare_starts(self) -> None:
        """Refuses to go on if the hosts have found different snapshots on disk. Each has looked by itself."""
        own = self._saved.path.name if self._saved else "none"
        found = dict.fromkeys(self.site.hosts.gather(own, str, self._state.sleep))
        if len(found) > 1:
            with self._state.while_open():
                self.refusal = (
                    f"the hosts have found different snapshots in snapshot_dir: {' and '.join(found)}. "
                    "All hosts must share that folder."
                )
                for client in self._state.clients.values():
                    unix_socket.send(client.connection, Refused(self.refusal))
        self._has_compared.set()

    # The ranks' messages, on the server's thread

    def _handle(self, connection: socket.socket, message: FromRank) -> None:
        rank = self._ranks.get(connection)
        with contextlib.suppress(CancelledError):
            if isinstance(message, Hello):
                self._greet(connection, message)
            elif rank is None:
                return
            elif isinstance(message, Taken):
                self._state.note_taken(rank, message)
            elif isinstance(message, Reserve):
                self._reserve(rank, message.size)
            elif isinstance(message, GaveUp):
                self._give_up(message.reason)
            else:
                self.refusal = self.refusal or message.reason

    def _greet(self, connection: socket.socket, hello: Hello) -> None:
        state = self._state
        if hello.rank in state.clients or hello.rank not in self.site.share.ranks:
            unix_socket.send(connection, Stop())
            return
        self.hellos.append(hello)
        if len(self.hellos) == 1:
            self._choose_start(hello)
            if not self.refusal:
                self._rounds = start_thread("rounds", self._run_rounds)
                if hello.folder and not state.committed:
                    self._has_compared.wait(_COMPARISON_TIMEOUT)
        with state.while_open():  # So that a refusal from the other thread misses no rank.
            if self.refusal:
                unix_socket.send(connection, Refused(self.refusal))
            else:
                self._welcome(connection, hello.rank)

    def _welcome(self, connection: socket.socket, rank: int) -> None:
        state = self._state
        start = self._start_of(rank)
        if self._saved and not state.clients:
            self._announce(
                f"going on from step {self._saved.snapshot.step}, with the snapshot {self._saved.path}"
            )
        step = self.start_step = start.step if start else 0
        progress = Progress()
        progress.write(step)
        self._ranks[connection] = rank
        state.clients[rank] = Client(connection, progress)
        unix_socket.send(connection, Welcome(start), [progress.fd, *self._storage.slots.descriptors(rank)])
        progress.close_descriptor()
        if state.wants_stop or (start and start.is_over):  # The other slot is then kept, for the disk.
            unix_socket.send(connection, Stop())
        else:
            state.lend(rank, step + 1)

    def _choose_start(self, hello: Hello) -> None:
        """Takes the options from the first rank. The disk counts only if there is no snapshot in memory."""
        self._state.every = hello.every
        disk = self._storage.disk
        folder = disk.folder = SnapshotFolder(Path(os.fsdecode(hello.folder))) if hello.folder else None
        if self._state.committed or folder is None:
            return
        disk.cancel()  # Or some hosts might see its snapshot become whole, and others not.
        try:
            folder.prepare()
            self._saved = folder.newest(self.site.share.world_size)
            unfinished = folder.unfinished()
        except UnusableSnapshotError as error:
            self.refusal = str(error)
            return
        except OSError as error:
            self.refusal = f"snapshot_dir cannot be used: {error}"
            return
        if self._saved:
            self._state.set_lineage(self._saved.snapshot.lineage)
        elif unfinished:
            self._announce(f"beginning at step 0: {unfinished[-1]} was never finished, and is left as it is")

    def _start_of(self, rank: int) -> Start | None:
        # No round can have ended, since this rank has not answered in any.
        if snapshot := self._state.committed:
            slot, size = self._storage.slots.find(rank, snapshot)
            return Start(snapshot.step, size, snapshot.is_over, slot)
        return self._saved.start_of(rank) if self._saved else None

    def _reserve(self, rank: int, size: int) -> None:
        clients = self._state.clients
        clients[rank].reserved = size
        # A rank that has not yet said its size is taken to have this one's.
        sizes = [(each in clients and clients[each].reserved) or size for each in self.site.share.ranks]
        sizes *= self.site.keepers_on_host
        if reason := lack_of_room(sizes, self._storage.slots, has_mirror=self._meeting.has_mirror):
            self._give_up(reason)
        else:
            unix_socket.send(clients[rank].connection, Reserved())

    def _give_up(self, reason: str) -> None:
        if not self._state.wants_stop:
            self._storage.warn(f"{reason} The job goes on without snapshots.")
        self._state.stop_snapshots()

    # The end

    def close(self) -> None:
        """Ends the rounds, and keeps the slots. A rank that still runs takes no more snapshots."""
        if self._is_closed:
            return
        self._has_compared.set()  # The server's thread may be waiting for that.
        self._server.stop()  # First, so that the snapshots which it still hears of count.
        self._state.close()
        self._is_closed = True  # Not sooner: if a signal cuts this short, the next call must stop the rounds.
        self._server.close()
        self._meeting.close()
        if self._rounds:
            self._rounds.join(_JOIN_TIMEOUT)
