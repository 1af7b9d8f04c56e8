"""What is known about each rank at one moment: the input of every diagnosis.

Ranks are global ranks. Times are seconds on the monotonic clock of the host that puts the snapshot
together. Reports store these types, so a new field needs a default and no field may change its meaning.
"""

from __future__ import annotations

from msgspec import Struct

from hangless.record._verdict import Verdict, Word


class Value(Struct, frozen=True, omit_defaults=True):
    """The base of the types here: immutable, and stored without the fields that have their default."""


class Kind(Word):
    """What a call does. The list, tensor and coalesced forms of a call are one kind.

    Ledgers store a kind by its position here, as does csrc/ledger.h, so a new one goes at the end.
    """

    CREATE = "creation"  # Operation 0 of every group; it waits for all members.
    BARRIER = "barrier"
    BROADCAST = "broadcast"
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    ALL_GATHER = "all_gather"
    GATHER = "gather"
    SCATTER = "scatter"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    SPARSE_ALL_REDUCE = "sparse all_reduce"
    SPLIT = "split_group"
    SEND = "send"
    RECV = "recv"


POINT_TO_POINT = frozenset({Kind.SEND, Kind.RECV})
REDUCTIONS = frozenset({Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER, Kind.SPARSE_ALL_REDUCE})


class State(Word):
    """Whether a call has ended, and how."""

    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"


class Frame(Value, frozen=True):
    """One frame of a stack or a traceback."""

    file: str
    line: int
    function: str
    library: bool = False
    """In an installed package, torch, hangless or the standard library, not in the user's code."""


class Site(Value, frozen=True):
    """The line that a call came from: the user's own, if that is known."""

    file: str
    line: int
    function: str
    by_torch: bool = False
    """Torch made the call on that line's behalf, as DDP does."""
    library: bool = False
    """The line is a library's, because the stack has no frame of the user's or was not followed that far."""
    via: Frame | None = None
    """The line of the installed package that made the call, beneath the user's line."""
    thread: str = ""
    """The name of the calling thread, if that is known and is not the main thread."""
    module: str = ""
    """The model's submodule for which torch made the call, if that is known."""


class Arguments(Value, frozen=True):
    """The arguments of a call that are too long for its fixed-size record.

    A rank adds them only when they are needed: at a mismatch, or at a stall on a stream.
    """

    sends: tuple[int, ...] = ()
    """Bytes for each member, in group order."""
    receives: tuple[int, ...] = ()
    """Bytes expected from each member, in group order."""
    text: str = ""
    """What the signature was made from, if not from sizes: a dense shape, the lists of a split."""


class Operation(Value, frozen=True):
    """One call on one rank: its arguments, how far it has come, and who waits for it."""

    id: int
    """Ascends with each call of this rank."""
    group: str
    """The key of its group."""
    seq: int
    """A collective's place in its group's order; sends and receives have a count of their own."""
    kind: Kind
    state: State = State.PENDING
    site: Site | None = None

    dtype: str = ""
    count: int = 0
    """Elements of this rank's own tensor; for an all-to-all, of all that it sends."""
    itemsize: int = 1
    reduce_op: str = ""
    peer: int | None = None
    """The root, destination or source. None where there is none, and for a receive from anyone."""
    tag: int = 0
    signature: int = 0
    """A hash of what else must be equal on all ranks, such as the sizes in an all-gather."""
    arguments: Arguments | None = None

    issued_at: float = 0.0
    finished_at: float = 0.0
    blocked_at: float = 0.0
    """When the engine last began a poll that found this call unable to move; 0 if never.

    Renewed every 20 ms for sends, receives and a group's oldest pending collective.
    """
    waited: float = 0.0
    """Time blocked since it last moved, less time during which this rank was suspended.

    A send or receive counts only while a thread waits for it without a timeout, or a future does.
    """
    timeout: float = 0.0

    waiters: int = 0
    """Threads blocked on it with no timeout of their own."""
    timed_waiters: int = 0
    has_future: bool = False
    """Its completion may run callbacks, which may make calls."""
    polled: bool = False
    """The program has asked whether it is complete."""

    on_stream: bool = False
    """A GPU runs it, and nothing compared it with the other ranks' calls before its launch.

    A collective's `tag` is then a digest of what must agree in it and in all of its group's earlier ones.
    A stream that is ordered after it counts as a timed waiter.
    Once a collective is done, `offered` is a digest of the dtypes in its group's copies so far.
    A send's or receive's `tag` is 1 if it was launched alone, and 0 if it may be part of a batch.
    `has_future` means that a stream may be waiting for it unseen: through its future, or inside NCCL.
    """
    queued: bool = False
    """Its stream has not reached it. `offered` is the id of a started call that holds that stream, or 0."""

    matched: int | None = None
    """The rank whose receive or send was matched with this one."""
    offered: int = 0
    """Bytes in the message that a receive was matched with."""
    mismatch: bool = False
    """The engine saw that the calls disagree, and stopped before it wrote anything."""
    sites_differ: bool = False
    """Ranks reduced together from different lines. With `mismatch` set, that is an error."""
    error: str = ""
    """What the wrapped backend said when it gave up. The call cannot finish, and waits for its verdict.

    With `mismatch` set, it is the engine's description of which ranks made which call.
    """
    error_at: float = 0.0
    dtypes_differ: bool = False
    """The engine saw that ranks passed different dtypes to a call that only copies. That is no error."""
    line_on_request: bool = False
    """It is a watched call without a `site`, which its rank looks up when it is asked for a trace."""
    stack: Thread | None = None
    """The thread that made this call, while the call could not finish. See `record/_traces.py`.

    If the caller had gone on by then, it is the main thread, wherever that was.
    """

    @property
    def nbytes(self) -> int:
        """The size of this rank's own tensor."""
        return self.count * self.itemsize

    @property
    def partner(self) -> int | None:
        """The other side of a send or receive, as far as it is known."""
        return self.peer if self.matched is None else self.matched

    @property
    def awaited(self) -> bool:
        """Whether the program has shown that it needs this call to finish."""
        return bool(self.waiters or self.timed_waiters or self.has_future or self.polled)

    @property
    def overdue(self) -> bool:
        """Whether it has a timeout, and has waited that long."""
        return 0 < self.timeout <= self.waited


class Failure(Value, frozen=True):
    """An exception in the user's program."""

    type: str
    text: str
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    verdict: Verdict | None = None
    """Set when the exception is a CollectiveError, or was caused by one."""
    earlier: tuple[Failure, ...] = ()
    """The exceptions that led to it, the nearest first."""
    process: str = ""
    """Where it was raised, if not in the rank's own process: "DataLoader worker process 0"."""


class Departure(Value, frozen=True):
    """A rank left a group, or the job, of its own accord: it was not killed."""

    at: float
    how: str
    """What it did, as in "rank 2 {how}": "destroyed the group", "exited"."""
    site: Site | None = None
    failure: Failure | None = None
    """The exception that it left with."""
    status: int | None = None
    """The exit status that its program had asked for, as with `sys.exit`."""
    status_follows: bool = False
    """Its process is ending with a status that only its `Death` will tell."""


SHRINKING = "left to shrink the group"
"""The `Departure.how` of a rank that leaves a group in order to join its smaller successor."""
CUDA_PART = "/cuda"
"""The suffix of the key and name of a group's CUDA part.

A group's CUDA calls are recorded as a second group, with a count of their own. A verdict on either part fails
both.
"""


class Abort(Value, frozen=True):
    """A rank aborted a group, which fails the group on all of its members."""

    at: float
    reason: str = ""
    site: Site | None = None
    interrupted: bool = False
    """It was caused by Ctrl-C or a signal handler's exception in a wait, not by `hangless.abort`."""


class Membership(Value, frozen=True):
    """One rank's view of one group."""

    key: str
    """Equal on ranks that mean the same group: same name, same use of that name, same members."""
    name: str
    """Torch's name for it. Numbers are used once in a job; other names may be used again."""
    members: tuple[int, ...]
    """In group order. Without this rank if it only passed through `new_group`."""
    description: str = ""
    site: Site | None = None
    warn_after: float | None = None
    deadlock_grace: float | None = None
    issued: int = -1
    """The `seq` of the last collective that this rank has entered; -1 before the group's creation."""
    completed: int = -1
    """The `seq` up to which all of its collectives are done."""
    abort: Abort | None = None
    verdict: Verdict | None = None
    failed_at: float = 0.0
    """When this rank received the verdict."""
    left: Departure | None = None
    shrunk_to: tuple[int, ...] = ()
    """The members of the group that a shrink made of this one, this rank among them."""
    job: str = ""
    """The title of the group's job, if that is not the job that is being diagnosed."""
    by_split: bool = False
    """The default group has a `device_id`, so stock NCCL would make this group by a split of that.

    A split tells groups apart by their members, so those that share no rank may share a number.
    """
    numbering: int = 0
    """Under a stock default group, how many default groups the process has made. Otherwise 0.

    Torch numbers groups anew under each. A rank that had no group of ours under the last does not know
    that the job has begun again, so its numbers must not be compared with those from before.
    """
    watched: bool = False
    """Torch's own backend serves it. Its collectives are copied from the Flight Recorder, now and then.

    They have no root and no reduce op, and on a stream no digests. A verdict on it raises nothing.
    On Gloo, a message's `offered` counts those between its two ranks that have ended on this rank.
    On NCCL, its `signature` is its place among the messages from its sender to its receiver, or 0.
    """
    has_unseen_calls: bool = False
    """A CUDA graph has captured calls of this group, and no record shows when its replays run them."""

    @property
    def title(self) -> str:
        """What messages call the group: its description if the user gave one, else its name."""
        return self.name if self.description in ("", "undefined") else self.description


class Grace(Value, frozen=True):
    """A `hangless.grace` section, in which the rank may keep others waiting for `seconds` longer."""

    seconds: float
    reason: str
    began_at: float
    ended_at: float | None = None


class Signal(Value, frozen=True):
    """A SIGINT or SIGTERM that reached one of the rank's Python handlers."""

    name: str
    at: float
    is_final: bool = False
    """Under Slurm: the rank is about to end or to leave the job, and does not run on."""


class Death(Value, frozen=True):
    """The process is gone. With neither signal nor status, the kernel did not say why."""

    at: float
    signal: str | None = None
    status: int | None = None


class Thread(Value, frozen=True):
    """One thread of a rank, and its stack."""

    name: str
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    holds_gil: bool = False
    handling: Failure | None = None
    """The exception whose `except`, `finally` or `__exit__` code it is running."""
    module: str = ""
    """The model's submodule for which torch is making a call on this thread."""


class Stacks(Value, frozen=True):
    """The stacks of a rank's threads at one moment."""

    taken_at: float
    threads: tuple[Thread, ...] = ()
    """The main thread comes first. Those known to issue no collectives may be left out."""
    complete: bool = False
    """The rank's own watchdog listed them, so no other Python thread could make a call."""
    moving: bool | None = None
    """Whether they ran while they were sampled, or slept; None if neither was seen."""
    workers: tuple[Thread, ...] = ()
    """The main threads of its child processes, such as DataLoader workers."""


class Silence(Value, frozen=True):
    """A rank's host does not answer, so nothing is known of what the rank does now."""

    seconds: float
    """Since the last contact, less time during which the observer was not running."""
    limit: float | None = None
    """`unreachable_after`; None if that is off."""
    ever_heard: bool = True
    """If not, the monitors may be kept apart by a firewall, and the silence proves nothing."""
    monitor_may_return: bool = False
    """The host's kernel answers, so its ranks may be about to replace a monitor that is stuck or dead."""
    kernel_answered: bool = False
    """During the silence, the host has accepted, refused or closed a connection. So it was not down."""


class Link(Value, frozen=True):
    """A rank's place in another job. A process with a side group is in two jobs at once."""

    title: str
    """What messages call that job. It is the same on all hosts."""
    rank: int
    world_size: int = 0
    name: str = ""
    """That job's name on this rank's host. Empty if hangless does not watch this process there."""
    program: str = ""
    is_home: bool = False
    """It is the job that was launched, and not a side group."""
    is_parent: bool = False
    """The rank there is not this process, but the one that it helps."""
    verdict: Verdict | None = None
    """The latest verdict that the rank received there, in words for this job."""
    culprits: tuple[int, ...] = ()
    """The culprits of that verdict, as ranks of that job."""
    failed_at: float = 0.0


class Gpu(Value, frozen=True):
    """A GPU on which a rank's process has a CUDA context."""

    index: int
    """Its number in that process, which depends on CUDA_VISIBLE_DEVICES."""
    name: str = ""
    pci_address: str = ""
    uuid: str = ""


class GpuFault(Value, frozen=True):
    """An error of a rank's own GPU, which one of its CUDA calls has met. The rank may live on."""

    at: float
    failure: Failure
    device: int | None = None
    """The `index` of the GPU that the call was on."""
    is_sticky: bool = False
    """No CUDA call of this rank can succeed any more, in any group."""
    groups: tuple[str, ...] = ()
    """The keys of the groups whose calls have met it."""


class RankSnapshot(Value, frozen=True):
    """All that is known of one rank: what its ledger says, and the state of its process."""

    rank: int
    host: str = ""
    pid: int = 0
    has_ledger: bool = True
    """If not, only the state of the process is known."""
    changed_at: float = 0.0
    """The last time a call was issued, matched or finished, or a thread began or gave up a wait.

    Read after the operations, so they all held from then until at least their `blocked_at`.
    """
    heartbeat_at: float = 0.0
    groups: tuple[Membership, ...] = ()
    operations: tuple[Operation, ...] = ()
    """Its calls, in the order in which it made them.

    Always there are the pending ones, each open group's last, and those whose sites differ. Older ones are
    added before a verdict's message is written.
    """
    unrecorded: int = 0
    """Pending calls that found no room in the ledger. With any, a missing call proves nothing."""
    graces: tuple[Grace, ...] = ()
    signal: Signal | None = None
    left: Departure | None = None
    death: Death | None = None
    stopped: bool = False
    """The process is stopped, by a signal or a debugger."""
    gil_held: bool = False
    """Its watchdog is silent and waits for the GIL."""
    stacks: Stacks | None = None
    silence: Silence | None = None
    spans_hosts: bool = False
    """Its job has ranks on other hosts."""
    links: tuple[Link, ...] = ()
    waits_elsewhere: bool = False
    """It has been blocked for a while in a call of one of its other jobs."""
    sampled_at: float = 0.0
    """The last time at which its ledger had all the calls of its watched groups. 0 if it has none."""
    gpus: tuple[Gpu, ...] = ()
    gpu_faults: tuple[GpuFault, ...] = ()
    """Oldest first. Only the last can be sticky."""


class JobSnapshot(Value, frozen=True):
    """The snapshots of all ranks of a job. They are taken one after another, not at one instant."""

    world_size: int
    now: float
    ranks: tuple[RankSnapshot, ...] = ()
    """A rank that has not reached hangless yet is missing."""

    @property
    def spans_hosts(self) -> bool:
        return any(rank.spans_hosts for rank in self.ranks)
