"""The native module: the shared-memory engine, the ledger's records, and the loops that copy and reduce.

Its source is in csrc/, where comm.h is the place to start. Times and durations are nanoseconds.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, TypeAlias, final

# C reads all of the following tuples by position, so their order must change at both ends together.

# A range of one tensor's bytes, in logical order; see `parse_piece` in csrc/bind_view.c.
#   Contiguous: (address, bytes)
#   Strided:    (address, bytes, skip, run, size, stride, size, stride, ...)
# A strided tensor consists of contiguous runs of `run` bytes, and the range begins after `skip` of its bytes.
# Its dimensions follow, outermost first, with strides in bytes.
Piece: TypeAlias = tuple[int, ...]
# Pieces that are taken as one sequence of bytes. None is no bytes.
View: TypeAlias = Piece | list[Piece] | None
# The bytes for each rank, or None for an even split.
Sizes: TypeAlias = tuple[int, ...] | None
# How a call is made: (whether the caller waits for it, the number of its `CallSite`, that site's hash or 0 if
# sites are not compared, timeout). csrc/bind_comm.c reads it by `enum options`, and `issue_in_python` in
# csrc/bind_fast_path.c builds one.
CallOptions: TypeAlias = tuple[bool, int, int, int]
# What a call does: (kind, dtype, item size, reduce op, this rank's factor, root or peer, tag, signature).
# csrc/bind_comm.c reads it by `enum spec`. The codes are those of record/_layout.py.
CallSpec: TypeAlias = tuple[int, int, int, int, float, int, int, int]
# The sizes of a group's shared memory: (ranks, bytes of a step buffer, bytes of a ring, bytes for a verdict).
Geometry: TypeAlias = tuple[int, int, int, int]

# The most ranks that a group can have on one host.
MAX_RANKS: int
# The instruction set that reductions use on this processor.
REDUCE_LOOPS: str

def memfd(name: str, /) -> int:
    """`os.memfd_create`, which some builds of Python lack."""

def pidfd(pid: int, /) -> int:
    """`os.pidfd_open`, which some builds of Python lack."""

def signal_thread(pid: int, thread: int, number: int, /) -> int:
    """Sends a signal to one thread of a process, given by the kernel's id for it."""

def count_python_runs() -> int:
    """A count that has grown by the next call if the main thread runs any Python code until then."""

def delay_aborts(wake_fd: int, until_noticed: int = 0, until_released: int = 0, /) -> None:
    """From now on, SIGABRT writes to this eventfd and waits for `release_abort`. With -1, it does not.

    It waits `until_noticed` at most for `notice_abort`, and after that `until_released` in all.
    """

def notice_abort() -> bool:
    """Whether a SIGABRT is waiting for `release_abort`."""

def release_abort() -> None:
    """Lets the SIGABRT that is waiting end the process."""

def delay_sigterm(seconds: int, /) -> None:
    """If SIGTERM has its default action, that now comes this much later, unless the process sends it."""

def await_sigterm(seconds: int, /) -> bool:
    """Waits for a SIGTERM that is delayed, and gives it `seconds` from now. False if the delay has ended."""

def end_sigterm_delay() -> None:
    """Gives SIGTERM its default action back, and ends one `await_sigterm`."""

def has_sigterm_come() -> bool:
    """Whether a SIGTERM to this process has been delayed."""

def segment_bytes(geometry: Geometry, /) -> int:
    """The size of a group's shared memory."""

def find_words(text: bytes, words: tuple[bytes, ...], /) -> list[bool]:
    """Whether each word occurs in the text. There may be 255 words, each of at least four bytes."""

def can_reduce(dtype: int, reduce_op: int, /) -> bool:
    """Whether the op has a meaning on that dtype."""

def memory(address: int, length: int, /) -> memoryview:
    """A writable view of raw memory, which the caller must keep alive."""

def copy(source: View, target: View, /) -> None:
    """Copies between two views of the same length."""

def overlap(first: View, second: View, /) -> bool:
    """Whether the views may share memory. With `second` None, whether the pieces of `first` may."""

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
    """Reduces the contiguous buffers at these addresses. See `reduce_stage` in csrc/reduce.h."""

def replace_variables(names: list[bytes], entries: list[bytes], /) -> list[bytes]:
    """Takes these variables out of C's environment, adds the entries, and returns those that it took out.

    An entry is `NAME=value`. Other threads may read variables meanwhile. `os.environ` does not change.
    """

def learn(
    tensor_type: type,
    dlpack_api: object,
    strided: object,
    dtypes: dict[Any, tuple[int, int]],
    unset_timeout: object,
    watchers: tuple[Callable[[], object], ...],
    /,
) -> None:
    """Hands over the objects of torch that `FastPath` and `cuda_signature` must recognise.

    `dlpack_api` is the capsule of DLPack's C exchange API. Without one of version 1, no tensor is plain.
    `dtypes` has the code and the item size of each dtype that a plain tensor may have. A watcher says whether
    something, such as the profiler, must see every call. While one does, all calls are declined.
    """

def users_frame(frame: FrameType, roles: dict[str, int], /) -> tuple[FrameType, tuple[str, int, int]]:
    """Goes outward to the first frame whose file has role 0, or else to the innermost of the highest role.

    Returns that frame, and a key: its file, its line, and the bitwise or of the roles that were passed.
    """

def cuda_signature(
    name: str, arguments: tuple[object, ...], option_fields: dict[type, tuple[str, ...]], /
) -> tuple[object, ...] | None:
    """A key that is equal for two CUDA calls which differ only in their tensors' memory and layout.

    `option_fields` has the attributes that matter in each class of options. None if the call has a timeout of
    its own, is being watched, or has other arguments than plain tensors, integers, lists and options.
    """

def known_site(roles: dict[str, int], sites: dict[tuple[str, int, int], Any], /) -> Any:
    """What `sites` has for the user's line beyond the calling function. None if it has nothing."""

@final
class FastPath:
    """Checks and issues one group's common calls, as the rows of engines/_fast_path.py describe them.

    `sites` has a `CallSite` for each known key of `users_frame`, and `find_site` gives that of any other
    line. With `compares_sites`, reductions carry their site's hash.
    """

    def __new__(
        cls,
        forms: tuple[tuple[Any, ...], ...],
        comm: object,
        rank: int,
        size: int,
        find_site: Callable[[], Any],
        roles: dict[str, int] | None,
        sites: dict[tuple[str, int, int], Any] | None,
        compares_sites: bool,
        /,
    ) -> FastPath: ...
    def issue(
        self, form: int, first: object, second: object, options: object, tag: object, timeout: int, /
    ) -> tuple[Any, bool, tuple[Any, ...], Any] | Literal[True] | None:
        """Issues a call, and waits for it if it is blocking. A send or a receive has its peer for `options`.

        Returns None if it has declined the call, and True if a blocking call is known to have succeeded.
        Otherwise it returns the `Op`, whether it is blocking, the tensors of `first`, and the `CallSite`.
        """

@final
class Ledger:
    """A ledger's mapped file, with room for `capacity` records. A forked child reads and writes nothing."""

    def __new__(cls, fd: int, capacity: int, bytes_after_ring: int = 0, /) -> Ledger: ...
    def store(self, offset: int, value: int, /) -> None:
        """Sets a 64-bit word of the header atomically."""
    def touch(self) -> None:
        """Records that the rank's calls have changed, for calls that have no record yet."""
    def load(self, offset: int, /) -> int: ...
    def read(self, offset: int, size: int, /) -> bytes: ...
    def write(self, offset: int, data: bytes, /) -> None: ...
    def write_notes(self, offset: int, data: bytes, expected: int, following: int, /) -> bool:
        """If the notes' word is `expected`, writes the data and then sets the word. True if it did."""

@final
class Entry:
    """The record of a call that Python moves. While the ring is nearly full, it may have to do without."""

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
        issued_at: int = 0,
        finished_at: int = 0,
        /,
    ) -> Entry:
        """The last two are for a call that is recorded late. With 0, each is the time of its recording."""

    def hold(self) -> bool:
        """Keeps the record in the ring until a `release`, or this object's end. False if there is none."""

    def finish_with(self, offered: int, /) -> None:
        """Like `finish(True)`, and leaves this as the record's `offered`."""
    def insist(self) -> None:
        """Gets the call a record from the ring's reserve, if it has none."""

    def release(self) -> None:
        """Undoes one `hold`."""

    def blocked(self, check_began_at: int = 0, /) -> tuple[int, bool]:
        """Records that a check has found the call blocked.

        Returns for how long it has been, and whether the program has shown that it needs the call done.
        """

    def set_blocked(self, at: int, waited: int, /) -> None:
        """Like `blocked`, for a caller that keeps the time itself."""

    def moved(self) -> None:
        """Records that the call has advanced, which restarts its timeout."""

    def flag(self, flags: int, /) -> None:
        """Adds flags of record/_layout.py."""

    def match(self, peer: int, offered: int, /) -> None:
        """Records that a send or a receive has been matched with a message of `offered` bytes."""

    def add_waiter(self, timed: bool, change: int, /) -> None:
        """Changes the number of threads that wait for the call, with or without a timeout of their own."""

    def finish(self, done: bool | None, /) -> None:
        """Records that the call has succeeded or failed. None takes the record back instead."""

class StreamCallFields:
    """The fields of a call on a CUDA stream. Those that hold an object are None until they are set."""

    def __init__(self, comm: Any, info: Any, site: int, timeout: int, /) -> None:
        """`info` is a `CudaCallInfo`. C reads it, and its metadata, by position."""
    comm: Any
    info: Any
    metadata: Any
    site: int
    timeout: int
    kind: int
    peer: int
    is_message: bool
    state: int
    earlier: tuple[Any, ...] | None
    """For the last collective of a replayed graph, the `info` of the group's others, which get no records."""
    entry: Entry
    id: int
    seq: int
    digest_before: int
    """The group's digest without this call, in case that the call is withdrawn."""
    device: int
    stream: Any
    """The stream that was current when it was launched."""
    start: Any
    """An event that completes when that stream reaches the call."""
    end: Any
    """An event behind the call, on a stream that waits for it."""
    work: Any
    """The backend's handle, until a stream waits for the call. It keeps the call's outputs alive."""
    weak_work: Callable[[], Any] | None
    """From then on, a weak reference to that handle."""
    outcome: Any
    """From then on, a future that holds no tensor. The backend completes it, but only after a delay."""
    blocker: Any
    """The last call that its stream was made to wait for before this one."""
    ahead: tuple[Any, ...] | None
    """The calls of the launch before it on a stream of the backend's. It cannot start until they end."""
    is_ordered: bool
    """Whether one of the program's streams waits for it."""
    is_internal: bool
    """Whether the backend runs it on a stream of its own."""
    owns_events: bool
    """False if it shares its events with the other calls of a batch."""

class StreamSteps:
    """The steps that every CUDA call of one group goes through. A subclass sets all the fields.

    `calls` are those of one launch. `backend_stream` is a key for the backend's own stream that runs them, or
    None if they run on the current stream or on one that is not known.
    """

    lock: Any
    communicator: Any
    stopped: bool
    issued: int
    threads: set[int]
    """The threads that have launched calls, and so might read the garbage that an abort leaves."""
    _ledger: Ledger | None
    _group: int
    _issued_messages: int
    _digest: int
    """A hash of all collectives so far. Like the two counts, it is guarded by `lock`."""
    _pending: dict[Any, None]
    _poll_at_count: int
    """A launch that leaves more calls pending than this calls the subclass's `poll_events`."""
    _inside: dict[object, int]
    """The communicator's `inside`."""
    _last_on_stream: dict[int, Any]
    """By each stream's address, the last call that it waits for."""
    _last_launches: dict[object, tuple[Any, ...]]
    """By `backend_stream`. A launch that follows a pending message calls the subclass's `_flag_ahead`."""
    _device: int | None
    _streams: dict[int, Any]
    """The streams of that device, by their addresses."""
    _spare_events: list[Any]
    _new_event: Callable[[], Any]
    _stream_address: Callable[[int], int]
    _stream_object: Callable[[int], Any]
    _is_capturing: Callable[[], bool]

    def _begin(self, calls: tuple[Any, ...], ordered: bool, backend_stream: object, /) -> bool:
        """Gives the calls a start event and records, and makes them pending. False if the group has stopped.

        With `ordered`, the current stream will wait for them.
        """

    def _follow(self, calls: tuple[Any, ...], backend_stream: object, work: Any, /) -> Any:
        """Gives launched calls the means to see their end. Returns `work`, or None if a stream has them."""

    def launch_again(
        self, calls: tuple[Any, ...], backend_stream: object, name: str, args: tuple[Any, ...], /
    ) -> Any:
        """Does `_begin`, calls the stock group's method `name`, and does `_follow`.

        The calls are ordered if there is no `backend_stream`.
        """

    def order_after(self, calls: tuple[Any, ...], work: Any, /) -> None:
        """Records that the current stream now waits for the calls, whose handle is `work`.

        From then on, stock torch lets the program free the outputs. So the calls let go of the handle.
        """

    def _retire(self, calls: tuple[Any, ...], is_done: bool, /) -> None:
        """Ends calls whose records are finished, and takes back their events. The caller holds `lock`."""

@final
class Op:
    """One call of a `Comm`. `Op` in engines/_interface.py describes the members."""

    state: int
    id: int
    seq: int
    kind: int
    peer: int
    mismatch: bool
    kept: Any
    def wait(self, duration: int = -1, counted: bool = True, /) -> int: ...
    def poll(self) -> int: ...
    def notify(self) -> bool: ...
    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]: ...
    def received(self) -> bytearray: ...

@final
class Comm:
    """The shared-memory communicator. `MemoryComm` in engines/_interface.py describes the members."""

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
        options: CallOptions,
        spec: CallSpec,
        input: View,
        output: View,
        kept: object,
        send_sizes: Sizes = None,
        receive_sizes: Sizes = None,
        /,
    ) -> Op:
        """Records and starts a call. On a failed or closed communicator, the call has failed already."""

    def pending(self) -> list[Op]:
        """The calls that have not ended. This also lets go of the tensors of those that have."""

    def stop(self) -> None: ...
    def close(self) -> None: ...
    def depart(self, rank: int, /) -> None: ...
    def latch(self, verdict: bytes, /) -> None:
        """Fails the group on all its ranks, unless another verdict came first."""
