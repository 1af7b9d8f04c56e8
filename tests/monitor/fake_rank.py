"""A rank without torch. It has a real ledger and link, reads commands and prints what its monitor says."""

import json
import os
import select
import socket
import sys
import time
from collections import defaultdict, deque
from pathlib import Path

import msgspec

from hangless import _native
from hangless.monitor import _protocol as protocol
from hangless.monitor._hosts import Network
from hangless.rank._launcher import is_watching
from hangless.rank._monitor_client import MonitorClient
from hangless.record import _folders as folders
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._agreement import CHECKPOINT_STRIDES
from hangless.record._event_settings import EventSettings
from hangless.record._snapshot import SHRINKING, Departure, Frame, Membership, Stacks, Thread
from hangless.record._writer import LedgerWriter
from hangless.system import _unix_socket as unix_socket
from hangless.system._addresses import local_address
from hangless.system._procfs import status_of
from hangless.telemetry._publisher import Publisher

CALLS_A_SECOND = 5000


def report(**event):
    print(json.dumps(msgspec.to_builtins(event)), flush=True)


class Rank:
    """Writes to its ledger what a real rank would. A command is the name of a method, with its arguments."""

    def __init__(self, rank, size, host, folder):
        pid = os.getpid()
        name = Path(folder).name
        self.me = protocol.Peer(rank, pid, status_of(pid).started, store_port=1000 + rank)
        identity = notes.Identity(name, rank, size, host, pid, self.me.started, 16, 480.0)
        self.ledger = LedgerWriter(folders.create_ledger_file(Path(folder), rank), identity)
        self.address = local_address(folder, "monitor")
        dump = _native.memfd("dump")
        job = protocol.JobInfo(name, size, folder, folder, launcher_speaks=is_watching())
        self.link = MonitorClient(
            self.address,
            job,
            lambda: (protocol.Hello(rank, ()), [self.ledger.fd, dump]),
            Publisher(EventSettings(), print),
        )
        self.link.maintain()
        self.groups = {}  # For each name: the group's index, its members, and its last sequence number.
        self.last = {}
        self.pending = {}
        self.shrinking = None  # The connection on which a shrink's answer is awaited.
        self.is_busy = False
        self.is_alarmed = False
        self.checkpoints = defaultdict(deque)
        self.digest = 0
        self.stream = None

    def network(self, network, listener=None):
        self.ledger.note(notes.SpansHosts())
        self.link.tell_network(msgspec.convert(network, Network), listener and socket.socket(fileno=listener))

    def join(self, group, members):
        self.groups[group] = [len(self.groups) + 1, tuple(members), -1]
        self.ledger.note(notes.Joined(len(self.groups), Membership(group, group, tuple(members))))
        self.call(group, kind=layout.CREATE)
        self.finish(group)

    def call(self, group="world", timeout=600, kind=layout.BARRIER):
        self.groups[group][2] += 1
        index, _, seq = self.groups[group]
        entry = _native.Entry(self.ledger.native, index, seq, kind, 0, int(timeout * 1e9), 1)
        entry.hold()
        self.last[group] = entry
        self.pending[group] = entry

    def finish(self, group="world"):
        self.pending.pop(group).finish(True)

    def work(self):
        self.is_busy = True

    def launch(self, calls, odd_at=None, hangs=False):
        """Makes calls on "world/cuda". That at `odd_at` has another size, and the last may never finish."""
        for left in reversed(range(calls)):
            self.groups["world/cuda"][2] += 1
            index, _, seq = self.groups["world/cuda"]
            count = 7 if seq == odd_at else 8
            self.digest = hash((self.digest, count))
            facts = layout.DTYPES.index("float32"), 4, 0, count, layout.NO_PEER, self.digest, 0
            flags = layout.ON_STREAM | layout.STARTED
            entry = _native.Entry(
                self.ledger.native, index, seq, layout.ALL_REDUCE, 0, 10**12, 0, *facts, flags
            )
            if hangs and not left:
                self.pending["world/cuda"] = entry
                return
            for stride in (1, *CHECKPOINT_STRIDES):
                if seq % stride == 0 and entry.hold():
                    self.checkpoints[stride].append(entry)
                    if len(self.checkpoints[stride]) > min(stride, 2):
                        self.checkpoints[stride].popleft().release()
            entry.finish(True)

    def keep_launching(self, since, odd_at=None):
        """Goes on making CUDA calls. Their number follows the clock, so that ranks keep about in step."""
        self.stream = since, odd_at

    def destroy(self):
        index, _, seq = self.groups["world/cuda"]
        self.ledger.note(notes.LeftGroup(index, Departure(time.monotonic(), "exited"), seq, seq))
        while self.checkpoints:
            for entry in self.checkpoints.popitem()[1]:
                entry.release()

    def launch_and_leave(self, **named):
        self.launch(**named)
        self.destroy()
        self.leave()

    def shrink(self, group="world", exclude=(), timeout=600):
        index, members, seq = self.groups[group]
        self.ledger.note(notes.LeftGroup(index, Departure(time.monotonic(), SHRINKING), seq, seq))
        self.shrinking = unix_socket.connect(self.address)
        unix_socket.send(self.shrinking, protocol.Join(group, members, self.me, tuple(exclude), timeout))

    def withdraw(self):
        self.shrinking.close()
        self.shrinking = None

    def leave(self):
        self.ledger.note(notes.LeftJob(Departure(time.monotonic(), "exited")))
        self.link.close()
        os._exit(0)

    def ask(self):
        self.link.ask(False)

    def tick(self):
        """Does one round of what a watchdog does, and any calls that go on by themselves."""
        self.ledger.beat()
        if self.is_busy:
            for _ in range(100):
                self.call()
                self.finish()
        if self.stream:
            since, odd_at = self.stream
            self.launch(
                int((time.monotonic() - since) * CALLS_A_SECOND) - self.groups["world/cuda"][2], odd_at
            )
        for entry in self.pending.values():
            entry.blocked(time.monotonic_ns())
        if self.pending and self.is_alarmed:
            self.link.ask(True)
        for message in self.link.messages():
            self.handle_message(message)
            report(**msgspec.to_builtins(message))
        self.link.maintain()
        answers = protocol.Admitted | protocol.LeftOut | protocol.NoArbiter
        if self.shrinking and (received := unix_socket.receive(self.shrinking, answers)):
            report(**msgspec.to_builtins(received[0]), memory=[os.fstat(fd).st_ino for fd in received[1]])
            self.withdraw()

    def handle_message(self, message):
        match message:
            case protocol.Gone():
                self.is_alarmed = True
            case protocol.Inspect():
                main = Thread("MainThread", (Frame("train.py", 100 + self.me.rank, "load"),))
                self.link.send(protocol.Inspected(Stacks(time.monotonic(), (main,), complete=True)))
            case protocol.Fail(verdict, (group,)):
                index, _, seq = self.groups[group]
                entry = self.pending.pop(group, None)
                if entry:
                    entry.finish(False)
                completed = seq - 1 if entry else seq
                self.ledger.note(notes.Failed(index, verdict, time.monotonic(), seq, completed))


def main():
    rank = Rank(*json.loads(sys.argv[1]))
    unread = b""
    while True:
        if select.select([0], [], [], 0.02)[0]:
            data = os.read(0, 2**20)
            if not data:
                return
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                command, named = json.loads(line)
                getattr(rank, command)(**named)
                report(type="Done")
        rank.tick()


if __name__ == "__main__":
    main()
