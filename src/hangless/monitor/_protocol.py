"""The messages between a rank and the monitor on its host. They travel over a Unix socket."""

from __future__ import annotations

from msgspec import Struct, field

from hangless.monitor._hosts import Network
from hangless.record._event_claims import EventClaims
from hangless.record._run_folder import RunFolder
from hangless.record._snapshot import Stacks
from hangless.record._verdict import Verdict

STOP_TIMEOUT = 6.0
"""A rank waits for `StopJudged` until this long after its signal. Collecting stacks takes the most time."""


class Message(Struct, frozen=True, omit_defaults=True):
    """The base of all messages.

    A message's tag and the names of its fields go over the socket. They stay when a class or an
    attribute is renamed, because `hangless status` may be of another release than the monitor.
    """


class JobInfo(Message, frozen=True, tag="JobInfo"):
    """What a monitor is told about its job when it starts, on its command line."""

    name: str
    world_size: int
    ledger_folder: str | None
    report_folder: str | None
    quiet: bool = False
    """The program has turned the `hangless` logger's warnings off."""
    launcher_speaks: bool = False
    """`hangless run` prints the verdict that has ended a rank, so the monitor need not."""
    title: str = ""
    """What messages call the job. Unlike `name`, it is the same on all hosts."""
    role: str = ""
    """Empty for a job that was launched. Otherwise what it is: a side group, or helpers of another job."""
    ends_with_ranks: bool = False
    """A scheduler kills the monitor as soon as the ranks of its host, or their launcher, have ended."""

    def event_claims(self) -> EventClaims:
        """For a monitor, or a rank that stands in for one."""
        return EventClaims(RunFolder.inherited(), self.name, self.ledger_folder)

    @property
    def judges_stops(self) -> bool:
        """Whether ranks that get SIGTERM wait for `StopJudged`. `hangless run` judges a stop by itself."""
        return self.ends_with_ranks and not self.launcher_speaks


class Peer(Message, frozen=True, tag="Peer"):
    """What is needed to find a rank's process, and its ledger even if that is not a file."""

    rank: int
    pid: int
    started: int
    """The process's start time in clock ticks, which tells it from a later one with the same pid."""
    ledger_fd: int = -1
    """The ledger's descriptor in that process. Others open it through /proc."""
    store_port: int = 0
    """In a shrink across hosts, the port on which the rank offers a store."""
    monitor_port: int = 0
    """In a shrink across hosts, the port that the rank holds for a new job's monitor."""


class Hello(Message, frozen=True, tag="Hello"):
    """A rank introduces itself, and the other ranks that it knows on this host.

    The message carries descriptors: the rank's ledger, the file that its stack is dumped to, and its
    pidfd if it has one.
    """

    rank: int
    peers: tuple[Peer, ...]


class Networked(Message, frozen=True, tag="Networked"):
    """A rank says that the job has other hosts.

    From a rank that has it, the message carries the listening socket that other monitors connect to.
    """

    network: Network


class DiagnosisRequest(Message, frozen=True, tag="Look"):
    """A rank says that it may need a verdict. The monitor answers with `Ack`."""

    alarmed: bool = True
    """True if the rank has seen a fault or a timeout. False if a call has only waited for a while."""


class Inspected(Message, frozen=True, tag="Inspected"):
    """A watchdog's answer to `Inspect`."""

    stacks: Stacks


class Probed(Message, frozen=True, tag="Probed"):
    """A watchdog's answer to `Probe`."""

    has_moved: bool
    stacks: Stacks | None


class Logged(Message, frozen=True, tag="Logged"):
    """A watchdog's answer to `Log`. The monitor prints a warning itself if the rank ends without this."""


class Ack(Message, frozen=True, tag="Heard"):
    """The monitor has received a message. A rank that gets no `Ack` runs the diagnosis itself."""

    may_be_late: bool = field(default=False, name="excusing")
    """A verdict may rightly be late: some rank has used `grace`, or a silent host may yet answer."""


class Gone(Message, frozen=True, tag="Gone"):
    """The monitor tells a rank that another rank has died."""

    rank: int


class Fail(Message, frozen=True, tag="Fail"):
    """The monitor tells a rank to fail these groups with this verdict."""

    verdict: Verdict
    groups: tuple[str, ...]
    completed: int = -1
    """The last collective that any member has finished. What the others need for it is on its way."""


class Inspect(Message, frozen=True, tag="Inspect"):
    """The monitor asks a rank's watchdog for the stacks of the rank's threads."""


class Probe(Message, frozen=True, tag="Probe"):
    """The monitor asks a rank's watchdog whether the rank has moved since the last `Probe`."""

    is_first: bool
    """It begins a series, so nothing before it counts."""
    sample_for: float
    """The seconds within which the next will come, if the rank still makes no call."""
    with_stacks: bool


class Log(Message, frozen=True, tag="Log"):
    """The monitor asks a rank to log a warning, so that it goes through the user's logging set-up."""

    text: str


class Trace(Message, frozen=True, tag="Trace"):
    """The monitor asks a rank's watchdog to write the rank's trace, for which a verdict is waiting."""


class Welcome(Message, frozen=True, tag="Welcome"):
    """The monitor's answer to `Hello`. It carries the monitor's heartbeat file (see `_heartbeat.py`)."""


class Port(Message, frozen=True, tag="Port"):
    """Carries the socket that other hosts' monitors connect to, for the rank to keep open."""


class PassedOn(Message, frozen=True, tag="PassedOn"):
    """The monitor tells a rank that is leaving that another host knows how it left, or that none can."""


class StopJudged(Message, frozen=True, tag="StopJudged"):
    """The monitor tells a rank that has had SIGTERM that it may end: the job has any verdict that is due."""


class Join(Message, frozen=True, tag="Join"):
    """A rank asks to be in a group after its shrink.

    It is sent on a connection of its own, and closing that withdraws the request. The answer is
    `Admitted`, `LeftOut` or `NoArbiter`.
    """

    group: str
    members: tuple[int, ...]
    me: Peer
    exclude: tuple[int, ...]
    timeout: float

    @property
    def rank(self) -> int:
        return self.me.rank


class Admitted(Message, frozen=True, tag="Admitted"):
    """The rank is in the shrunk group. If that is on one host, the message carries its shared memory."""

    peers: tuple[Peer, ...]
    """The members. Those on other hosts have only their rank and ports, and their pid is 0."""
    job: str
    secret: str
    """With `job`, the identity of a new job, if the group needs one. Both are equal on all hosts."""


class LeftOut(Message, frozen=True, tag="LeftOut"):
    """The rank is not in the shrunk group."""

    reason: str
    members: tuple[int, ...]


class NoArbiter(Message, frozen=True, tag="NoArbiter"):
    """The monitor that would decide the shrink does not answer."""

    host: str
    """The name of its host. Empty if that is not known."""
    seconds: float
    """For how long it has not answered."""


FromRank = Hello | Networked | DiagnosisRequest | Inspected | Probed | Logged | Join
FromMonitor = Ack | Gone | Fail | Inspect | Probe | Log | Trace | Welcome | Port | PassedOn | StopJudged
