"""The native module; csrc/ has its source. Durations are nanoseconds."""

from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias, final

# (address, bytes), or for a strided tensor (address, bytes, skip, run, size, stride, size, stride, ...)
Piece: TypeAlias = tuple[int, ...]
View: TypeAlias = Piece | list[Piece] | None
# Bytes for each rank, or None for an even split
Sizes: TypeAlias = tuple[int, ...] | None
# (whether the caller waits, the number of its line, that line's hash where it must agree, timeout)
CallOptions: TypeAlias = tuple[bool, int, int, int]
# (kind, dtype, item size, reduce op, this rank's factor, peer, tag, signature)
CallSpec: TypeAlias = tuple[int, int, int, int, float, int, int, int]
# (ranks, bytes per step buffer, bytes per channel, bytes for a verdict)
Geometry: TypeAlias = tuple[int, int, int, int]

MAX_RANKS: int
REDUCE_LOOPS: str

def memfd(name: str, /) -> int: ...
def pidfd(pid: int, /) -> int: ...
def signal_thread(pid: int, thread: int, number: int, /) -> int: ...
def segment_bytes(geometry: Geometry, /) -> int: ...
def can_reduce(dtype: int, reduce_op: int, /) -> bool: ...
def memory(address: int, length: int, /) -> memoryview: ...
def copy(source: View, target: View, /) -> None:
    """The two have the same length."""

def overlap(first: View, second: View, /) -> bool:
    """With `second` None: whether the pieces of `first` overlap each other."""

def reduce(
    dtype: int,
    reduce_op: int,
    out: int,
    inputs: list[int],
    weights: list[float] | None,
    length: int,
    raw: bool,
    ranks: int,
    /,
) -> None:
    """One stage of a reduction over flat memory, as csrc/reduce.h describes it."""

def learn(
    tensor_type: type,
    strided: object,
    options_type: type,
    unset_timeout: object,
    all_reduces: dict[tuple[Any, int], CallSpec],
    watchers: tuple[Callable[[], object], ...],
    /,
) -> None:
    """What `flat` and `all_reduce_again` need of torch. While a watcher answers yes, the second declines."""

def flat(tensor: object, /) -> Piece | None:
    """The memory of a contiguous, dense CPU tensor of no subclass. None for all else."""

def users_frame(frame: FrameType, roles: dict[str, int], /) -> tuple[FrameType, tuple[str, int, int]]:
    """The first frame outward whose file has role 0, or the last; its file, line and the roles passed."""

def all_reduce_again(
    tensors: object,
    options: object,
    timeout: int,
    issue: Callable[..., Any],
    roles: dict[str, int],
    origins: dict[tuple[str, int, int], Any],
    /,
) -> Op | None:
    """Issues a blocking all-reduce if its tensor is flat and its line and kind are known. Otherwise None."""

@final
class Ledger:
    def __new__(cls, fd: int, capacity: int, /) -> Ledger: ...
    def store(self, offset: int, value: int, /) -> None:
        """Sets a word of the header atomically."""

@final
class Entry:
    """The record of a call that Python moves."""

    id: int
    def __new__(
        cls,
        ledger: Ledger,
        group: int,
        seq: int,
        kind: int,
        site: int,
        timeout: int,
        waiters: int,
        dtype: int = 0,
        itemsize: int = 1,
        reduce_op: int = 0,
        count: int = 0,
        peer: int = -1,
        tag: int = 0,
        signature: int = 0,
        flags: int = 0,
        timed_waiters: int = 0,
        /,
    ) -> Entry: ...
    def hold(self) -> bool:
        """Keeps the record in the ring until as many `release`s, or this object's end. False without one."""

    def insist(self) -> None:
        """Gets it a record even in a full ring."""

    def release(self) -> None: ...
    def blocked(self, look_began_at: int = 0, /) -> tuple[int, bool]:
        """Notes a look that found it stuck. Returns the time waited, and whether anyone wants it done."""

    def moved(self) -> None: ...
    def flag(self, flags: int, /) -> None: ...
    def match(self, peer: int, offered: int, /) -> None: ...
    def add_waiter(self, timed: bool, change: int, /) -> None: ...
    def finish(self, done: bool | None, /) -> None:
        """None takes the record back, for a call that was refused after all."""

@final
class Op:
    state: int
    id: int
    seq: int
    kind: int
    peer: int
    mismatch: bool
    kept: Any
    def wait(self, duration: int = -1, counted: bool = True, /) -> int:
        """Returns the state. If a signal handler raises, the whole communicator is stopped first."""

    def poll(self) -> int: ...
    def notify(self) -> bool:
        """Has its end counted on the completion descriptor; False if it is over already."""

    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]: ...
    def received(self) -> bytearray:
        """All ranks' parts of a sparse all-reduce, once."""

@final
class Comm:
    verdict: bytes | None
    departed: int
    alarmed: bool
    stopped: bool
    out_of_memory: bool
    issued: int
    completed: int
    def __new__(
        cls,
        fd: int,
        rank: int,
        geometry: Geometry,
        one_phase_bytes: int,
        ledger: Ledger,
        group: int,
        alarm_fd: int,
        completion_fd: int,
        sites_must_agree: bool,
        is_crowded: bool,
        /,
    ) -> Comm: ...
    def issue(
        self,
        how: CallOptions,
        what: CallSpec,
        input: View,
        output: View,
        kept: object,
        send_sizes: Sizes = None,
        receive_sizes: Sizes = None,
        /,
    ) -> Op:
        """Records and starts a call. On a failed or closed communicator the call has failed already."""

    def pending(self) -> list[Op]:
        """Also lets go of the tensors of calls that are over."""

    def stop(self) -> None: ...
    def close(self) -> None: ...
    def depart(self, rank: int, /) -> None: ...
    def latch(self, verdict: bytes, /) -> None:
        """Fails the group on all its ranks, unless another verdict came first."""
