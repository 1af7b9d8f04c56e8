"""The events that a log's messages stand for. `formats/` makes them, and `rules/` reads them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from hangless.importers._result import Quote
from hangless.record._snapshot import Frame
from hangless.record._verdict import Area, Cause

DEFAULT_GROUP = "0"


class Role(Enum):
    """What part an event can play in a failure."""

    FAULT = auto()
    """Something went wrong in the process itself, or on its GPU."""
    EXIT = auto()
    """A launcher saw the process end with a status other than 0."""
    SIGNALLED = auto()
    """The launcher stopped the process, because another had failed."""
    TIMED_OUT = auto()
    """The process waited for others, in vain."""
    DISCONNECTED = auto()
    """The process lost its connection to another."""
    FOLLOWED = auto()
    """The process failed in another way that follows from a failure elsewhere."""
    COMPARED = auto()
    """The process found that another's call differs from its own."""
    PROGRESS = auto()
    """The process said, after a failure, how far it had got."""
    UNCLEAR = auto()
    """An error that may be the process's own, or follow from another's."""
    JOB_FAULT = auto()
    """Something is wrong that is no single rank's doing, whichever ranks report it."""
    NETWORK = auto()
    """A connection could not be made or used. A peer's death can cause that too."""
    HOST_LOST = auto()
    STOP = auto()
    """The job was ended from outside."""
    VERDICT = auto()
    """The job used hangless, which has printed its own verdict."""
    CONTEXT = auto()
    """No failure by itself: a stack, or the start of an error that may be cut off."""


VICTIM_ROLES = frozenset({Role.TIMED_OUT, Role.DISCONNECTED, Role.FOLLOWED, Role.COMPARED})


class Weight(IntEnum):
    """How sure it is that an event is a cause, and does not follow from another failure."""

    WEAK = auto()
    """It often follows from another."""
    STRONG = auto()
    """It is a cause, unless the process was already a victim."""
    PROOF = auto()
    """It never follows from another."""


class Topic(Enum):
    """Events of one topic can be two views of one fault, such as an Xid and a CUDA error."""

    GPU = auto()
    KILL = auto()


@dataclass(frozen=True, eq=False)
class Meaning:
    """What a kind of message means."""

    role: Role
    cause: Cause = Cause.TRANSPORT
    area: Area | None = None
    advice: str = ""
    """What to do about it, in whole sentences."""
    weight: Weight = Weight.STRONG
    topic: Topic | None = None
    is_host_fault: bool = False
    is_often_harmless: bool = False
    """Whether healthy jobs print it too. It then counts only beside another failure."""

    @property
    def is_specific(self) -> bool:
        """Whether we know this very fault, and not only that there was some exception."""
        return bool(self.advice)


class Process(NamedTuple):
    """Whatever a message tells of the process that it is about."""

    rank: int | None = None
    """The global rank."""
    host: str | None = None
    pid: int | None = None
    local_rank: int | None = None
    task: int | None = None
    """Slurm's or MPI's number for it, or for the launcher that started it."""
    bus: int | None = None
    """The PCI address of its GPU, as NCCL writes it."""
    label: str | None = None
    """The host's name or address that pdsh put before the line. Other lines may call the host otherwise."""


class Place(NamedTuple):
    """Where and when a message was written."""

    quote: Quote
    offset: int
    """In characters from the start of its file."""
    time: float | None


class GroupTag(NamedTuple):
    """The group and rank that a backend puts in brackets before a message."""

    group: str | None
    """None in a bare `[Rank 3]`."""
    description: str
    group_rank: int
    """The rank within the group."""


@dataclass(frozen=True)
class FailedCall:
    """A call that timed out or lost its connection. Only the older NCCL backend gives the fields."""

    seq: int | None = None
    op: str = ""
    inputs: int | None = None  # The number of elements, like `outputs`.
    outputs: int | None = None
    is_cut: bool = False  # Whether the line broke off before the sizes.
    timeout: float = field(default=0.0, compare=False)  # In seconds, like `waited`.
    waited: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class GroupStatus:
    """The numbers of a rank's last issued, last completed and failed call in one group."""

    issued: int
    completed: int
    failed: int | None


@dataclass(frozen=True)
class Absence:
    """A process's report that others did not come. All ranks in it are numbered within the group."""

    reporter: int | None
    absent: tuple[int, ...]
    where: str
    """What they did not come to, as in "monitored_barrier"."""


@dataclass(frozen=True)
class Comparison:
    """What some ranks did, in words, where all must do the same. They are numbered within the group."""

    sides: tuple[tuple[int, str], ...]
    """The reporter comes first."""
    subject: str
    """What follows "rank 2" in a verdict, as in "called a different collective"."""


@dataclass(frozen=True)
class Exit:
    """How a process ended."""

    status: int
    """Negative for a signal."""
    is_first: bool
    """Whether its launcher saw it fail before any other."""


@dataclass(frozen=True)
class Blame:
    """The global ranks that a verdict of hangless names."""

    culprits: tuple[int, ...]


@dataclass(frozen=True)
class Chain:
    """Marks the line between two exceptions, of which the second was raised while the first was handled."""


@dataclass(frozen=True)
class Event:
    """One thing that a log reports. Two events are equal if one only repeats the other."""

    meaning: Meaning
    process: Process
    what: str
    """The words that follow "rank 2". If the event is not about a process, they are a whole statement."""
    place: Place = field(compare=False)
    detail: FailedCall | GroupStatus | Absence | Comparison | Exit | Blame | Chain | None = None
    tag: GroupTag | None = None
    frames: tuple[Frame, ...] = field(default=(), compare=False)
    """Outermost first."""
    may_be_caught: bool = False
    """Whether it is an exception or a warning that the program may have printed and survived."""
    is_repeated: bool = field(default=False, compare=False)
    """Whether its file holds it more than once."""
    rank: int | None = None
    """The global rank, once `_owners.py` has worked it out."""
    assumption: str = ""
    """What `rank` rests on, as a sentence. Empty if the log states it."""

    @property
    def role(self) -> Role:
        return self.meaning.role

    @property
    def time(self) -> float | None:
        return self.place.time

    @property
    def file(self) -> str:
        return self.place.quote.file

    @property
    def ends_the_job(self) -> bool:
        """Whether it shows that the scheduler has ended every rank, for a reason of its own."""
        return self.role in (Role.STOP, Role.HOST_LOST) and self.meaning.weight is Weight.STRONG

    @property
    def group_ranks(self) -> list[int]:
        """The ranks in the message that are numbered within a group."""
        ranks = [self.tag.group_rank] if self.tag else []
        if isinstance(self.detail, Absence):
            ranks += [self.detail.reporter or 0, *self.detail.absent]
        elif isinstance(self.detail, Comparison):
            ranks += [rank for rank, _ in self.detail.sides]
        return ranks
