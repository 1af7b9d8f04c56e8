"""Makes, connects and splits torch's NCCL backend, with torch's own handling of failures turned off.

Torch's watchdog would otherwise kill the process on a timeout, before there is a verdict. The backend has two
generations, and both are served: the older one, and the rewritten one of torch 2.16.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hangless._native import replace_variables
from hangless._options import TRUE_WORDS
from hangless.compat import _libraries
from hangless.compat._world import Store
from hangless.system._locks import process_lock

# Torch's watchdog reads these when a backend is made. With all at 0 it only tidies up and notes errors.
_WATCHDOG_VARIABLES = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_FR_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_TEARDOWN_ON_TIMEOUT",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS",
    "TORCH_NCCL_PROPAGATE_ERROR",
    "TORCH_NCCL_DESYNC_DEBUG",
    # For each failed call it would sleep four times this long, holding a lock that every launch needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
    "TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC",
)
# The backend's own timeout, which should never run out. Torch counts it in places as 32 bits of milliseconds,
# so it can be little longer. It is not round, so that it can be told from a timeout that a user has chosen.
NO_TIMEOUT = timedelta(days=24, seconds=4321)
NCCL_ONLY_ATTRIBUTES = (
    *("get_error", "mem_allocator", "allocate_tensor", "supports_tensor_alloc"),
    *("suspend", "resume", "memory_stats", "supports_window", "new_window", "setUsePgForSymmMemRendezvous"),
    *("_enable_collectives_timing", "_register_on_completion_hook", "_wait_for_pending_works"),
)
"""What only NCCL's backend implements. From torch 2.14, a Python `Backend` has placeholders for these."""


class _Environment:
    """Sets the variables of torch's watchdog to 0 while a backend is being made.

    Only C's environment changes, in a way that other threads cannot trip over. `os.environ` stays the user's.
    """

    def __init__(self) -> None:
        self._lock = process_lock()  # Guards the two below.
        self._names = [name.encode() for name in _WATCHDOG_VARIABLES]
        self._user_entries: list[bytes] | None = None
        self._depth = 0  # How many `disarmed` blocks are open, on all threads.

    @contextlib.contextmanager
    def disarmed(self) -> Iterator[None]:
        """A block in which new backends have their watchdog disarmed.

        Several threads may be in it together. The last to leave puts the user's values back.
        """
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self._user_entries = replace_variables(self._names, [name + b"=0" for name in self._names])
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    self.restore()

    def restore(self) -> None:
        """Ends all blocks. A forked child needs this too, since it lacks the threads that are in them."""
        self._depth = 0
        entries, self._user_entries = self._user_entries, None
        if entries is not None:
            replace_variables(self._names, entries)


def user_value(name: str) -> str:
    """The value of one of torch's variables, in lower case. Like torch, it also tries without `TORCH_`."""
    return (os.environ.get(name) or os.environ.get(name.removeprefix("TORCH_"), "")).strip().lower()


environment = _Environment()
os.register_at_fork(after_in_child=environment.restore)


class Nccl(NamedTuple):
    """One instance of torch's NCCL backend."""

    group: Any
    """A stock process group around the backend, so that calls take the path they take without us."""
    backend: Any


class GroupNames(NamedTuple):
    """How a group appears in NCCL's logs and Flight Recorder dumps. `members` are global ranks."""

    name: str
    description: str
    members: Sequence[int]


def _backend_class() -> Any:
    return dist.ProcessGroupNCCL


def _is_rewritten() -> bool:
    """Whether this torch has the rewritten generation of the backend."""
    return not hasattr(_backend_class(), "comm_split_count")


def has_stream_per_pair(is_connected: bool) -> bool:
    """Whether a lone send or receive runs on a stream that only its two ranks' lone ones share.

    Otherwise it runs on the backend's one stream, with all other asynchronous calls. `is_connected` says
    whether `connect` or a split has connected the backend.
    """
    return not is_connected and not _is_rewritten()


def outcome_delay() -> float:
    """How long after a call's end the backend's watchdog may take to complete its `get_future_result`."""
    return 1.0 if _is_rewritten() else 0.1


def guess_device(global_rank: int) -> int:
    """The GPU that stock torch takes for a group that has been given none, and has used none."""
    local_rank = os.environ.get("LOCAL_RANK") if _is_rewritten() else None
    return int(local_rank or global_rank) % torch.cuda.device_count()


def options_for(given: Any, names: GroupNames) -> Any:
    """The options for a new backend: a copy of the user's, if any, with the group's names and no timeout."""
    options = _backend_class().Options() if given is None else copy.deepcopy(given)
    options._timeout = NO_TIMEOUT
    options.group_name = names.name
    options.global_ranks_in_group = list(names.members)
    return options


def with_own_connection(store: Store) -> Store:
    """The same store through a new connection, where it offers one.

    NCCL waits inside the store, which holds up all other requests on the same connection.
    """
    try:
        return store.clone()  # type: ignore[attr-defined, no-any-return]
    except RuntimeError as error:
        if isinstance(error, dist.DistError):
            raise
        return store  # One written in Python need not have the method.


def _wrap_in_group(backend: Any, store: Store, names: GroupNames, device: int | None) -> Nccl:
    group: Any = dist.ProcessGroup(store, backend.rank(), backend.size())
    kind = dist.ProcessGroup.BackendType.NCCL
    if device is not None:  # The backend takes it from the group, and the rewritten one guesses without.
        group.bound_device_id = torch.device("cuda", device)
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, backend)
    group._set_group_name(names.name)
    group._set_group_desc(names.description)
    return Nccl(group, backend)


def new_nccl(store: Store, rank: int, names: GroupNames, options: Any, device: int) -> Nccl:
    """Makes a backend, which waits for no peer until its first call or `connect`."""
    options = options_for(options, names)
    arguments = [store, rank, len(names.members), options]
    if _is_rewritten():  # Its constructor would connect.
        options.lazy_init = True
        arguments.append(torch.device("cuda", device))
    with environment.disarmed():
        backend = _backend_class()(*arguments)
    return _wrap_in_group(backend, store, names, device if _is_rewritten() else None)


def is_lazy(options: Any) -> bool:
    """Whether the user's options ask NCCL not to connect before the first call."""
    return bool(getattr(options, "lazy_init", False))


def connect(nccl: Nccl, device: int) -> None:
    """Connects the backend on this device, and blocks until all ranks have done so."""
    gpu = torch.device("cuda", device)
    nccl.group.bound_device_id = gpu
    nccl.backend.bound_device_id = gpu
    if _is_rewritten():  # While it is lazy, it ignores the request.
        nccl.backend.options.lazy_init = False
    nccl.backend.eager_connect_single_device(gpu)


def create_communicator(nccl: Nccl, device: int) -> None:
    """Does what the first collective would before its launch, and blocks until all ranks have done so.

    `connect` will not do: after it, the older backend runs all sends and receives on one stream. NCCL
    discards a collective without elements, so nothing is sent.
    """
    options = dist.AllreduceOptions()
    options.asyncOp = False
    nccl.group.allreduce([torch.zeros(0, device=torch.device("cuda", device))], options)


def is_nonblocking(nccl: Nccl) -> bool:
    """Whether its communicators are of the kind that NCCL lets one thread abort while another waits."""
    for setting in (os.environ.get("NCCL_COMM_BLOCKING"), nccl.backend.options.config.blocking):
        if str(setting) in ("0", "1"):
            return str(setting) == "0"
    return user_value("TORCH_NCCL_USE_COMM_NONBLOCKING") in TRUE_WORDS


def communicator_address(nccl: Nccl, device: int) -> int:
    """The address of the group's communicator on this device, or 0 if it has none.

    Ask as soon as it exists. The older backend takes a lock for this without releasing the GIL, and a split
    holds that lock while it waits for the peers.
    """
    with torch.cuda.device(device):
        return int(nccl.backend._comm_ptr())


def revoke(address: int) -> bool:
    """Ends the kernels and the host's waits of a communicator, and frees nothing.

    Returns whether it could: NCCL has had `ncclCommRevoke` only since 2.28.
    """
    function = _libraries.function("ncclCommRevoke", may_block=True)
    if function is None or not address:
        return False
    function(ctypes.c_void_p(address), 0)  # Even if it reports an error, it has first set the abort flag.
    return True


def split_nccl(
    parent: Nccl, device: int, store: Store, ranks: Sequence[int], names: GroupNames, options: Any
) -> Nccl | None:
    """Splits off this rank's child backend, whose members are `ranks`. A rank in no child passes none.

    All ranks of the connected parent call this, and it blocks until they have. The caller keeps the
    environment disarmed meanwhile: this thread may never return to restore it.
    """
    if not ranks:
        parent.backend.perform_nocolor_split(torch.device("cuda", device))
        return None
    options = options_for(options, names)
    if _is_rewritten():
        return _wrap_in_group(parent.backend.split(store, list(ranks), options), store, names, device)
    options.split_from = parent.backend
    options.split_color = min(ranks)
    backend = _backend_class()(store, list(ranks).index(parent.backend.rank()), len(ranks), options)
    child = _wrap_in_group(backend, store, names, device)
    connect(child, device)
    return child


def has_failed(outcome: Any) -> bool:
    """Whether NCCL has given up on a call, by the future from its `get_future_result`.

    The handle's `is_completed` does not tell: it is true for such a call too.
    """
    return bool(outcome.done() and outcome.value())


def error_of(nccl: Nccl) -> str:
    """The backend's asynchronous error in words, or "" if it has none."""
    state = nccl.backend.get_error()
    return f"NCCL reports an asynchronous error ({state.name})" if int(state) else ""
