"""What ranks and their monitor say to each other."""

from __future__ import annotations

from msgspec import Struct, field

from hangless.monitor._hosts import Network
from hangless.record._snapshot import Stacks
from hangless.record._verdict import Verdict


class Message(Struct, frozen=True, omit_defaults=True):
    """The base of all messages.

    A message's tag is what goes over the socket. It stays when its class is renamed, because
    `hangless status` may be of another release than the monitor that it asks.
    """


class JobInfo(Message, frozen=True, tag="JobInfo"):
    name: str
    world_size: int
    ledger_folder: str | None
    report_folder: str | None
    quiet: bool = False
    """The program has turned the `hangless` logger's warnings off."""
    launcher_speaks: bool = False
    """`hangless run` prints the verdict that has ended a rank."""


class Peer(Message, frozen=True, tag="Peer"):
    """Enough to find a rank's process, and its ledger even if that is not a file."""

    rank: int
    pid: int
    started: int
    ledger_fd: int = -1
    store_port: int = 0
    monitor_port: int = 0
    """In a shrink across hosts: where the rank offers a store, and a socket for a new job's monitor."""


class Hello(Message, frozen=True, tag="Hello"):
    """Comes with the rank's ledger, the file that its stack is dumped to, and its pidfd if it has one."""

    rank: int
    peers: tuple[Peer, ...]


class Networked(Message, frozen=True, tag="Networked"):
    """The job has other hosts. From one rank, this comes with the socket on which they will call."""

    network: Network


class DiagnosisRequest(Message, frozen=True, tag="Look"):
    """Something here may need a verdict. The answer is `Ack`."""

    alarmed: bool = True
    """If not, a call has only been waiting for a while."""


class Inspected(Message, frozen=True, tag="Inspected"):
    stacks: Stacks


class Ack(Message, frozen=True, tag="Heard"):
    may_be_late: bool = field(default=False, name="excusing")
    """A verdict may rightly be late: some rank has used `grace`, or a silent host may yet answer."""


class Gone(Message, frozen=True, tag="Gone"):
    rank: int


class Fail(Message, frozen=True, tag="Fail"):
    verdict: Verdict
    groups: tuple[str, ...]
    completed: int = -1
    """The last collective that any member has finished. What the others need for it is on its way."""


class Inspect(Message, frozen=True, tag="Inspect"):
    pass


class Log(Message, frozen=True, tag="Log"):
    text: str


class Join(Message, frozen=True, tag="Join"):
    """A rank wants to be in a group after its shrink. Sent on a connection of its own."""

    group: str
    members: tuple[int, ...]
    me: Peer
    exclude: tuple[int, ...]
    timeout: float

    @property
    def rank(self) -> int:
        return self.me.rank


class Admitted(Message, frozen=True, tag="Admitted"):
    """Comes with the new group's memory, if that is on one host."""

    peers: tuple[Peer, ...]
    """Those on other hosts have only their rank and ports; their pid is 0."""
    job: str
    secret: str
    """For a new job, if the group needs one. Equal on all hosts."""


class LeftOut(Message, frozen=True, tag="LeftOut"):
    reason: str
    members: tuple[int, ...]


class NoArbiter(Message, frozen=True, tag="NoArbiter"):
    """The monitor that would decide the shrink does not answer."""

    host: str
    """Empty if it is not known."""
    seconds: float


FromRank = Hello | Networked | DiagnosisRequest | Inspected | Join
FromMonitor = Ack | Gone | Fail | Inspect | Log
