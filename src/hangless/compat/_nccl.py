"""Torch's NCCL backend, in both of its generations: the older one, and the rewritten one of torch 2.16."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hangless.compat._world import Store

# Torch's watchdog reads these when a backend is made. With all at 0 it only tidies up and notes errors.
_DISARMED = (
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
# As long as a timeout can be where torch counts its milliseconds in 32 bits.
NO_TIMEOUT = timedelta(days=24)
NCCLS_OWN = (
    *("get_error", "mem_allocator", "allocate_tensor", "supports_tensor_alloc"),
    *("suspend", "resume", "memory_stats", "supports_window", "new_window", "setUsePgForSymmMemRendezvous"),
    *("_enable_collectives_timing", "_register_on_completion_hook", "_wait_for_pending_works"),
)
"""From torch 2.14, a `Backend` written in Python inherits placeholders for these."""


class _Environment:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: dict[str, str | None] = {}
        self._depth = 0

    @contextlib.contextmanager
    def disarmed(self) -> Iterator[None]:
        """Threads may be in here together. The last to leave puts the user's values back."""
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self._users = {name: os.environ.get(name) for name in _DISARMED}
                os.environ.update(dict.fromkeys(_DISARMED, "0"))
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                while self._users and not self._depth:
                    name, value = self._users.popitem()
                    if value is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value

    def users_value(self, name: str) -> str:
        """Torch also reads the name without its prefix."""
        with self._lock:
            value = self._users.get(name, os.environ.get(name))
        return (value or os.environ.get(name.removeprefix("TORCH_"), "")).strip().lower()


environment = _Environment()


class Nccl(NamedTuple):
    group: Any
    """A stock process group around the backend, so that calls take the path they take without us."""
    backend: Any


class Names(NamedTuple):
    name: str
    description: str
    members: Sequence[int]


def _backend_class() -> Any:
    return dist.ProcessGroupNCCL


def _is_rewritten() -> bool:
    return not hasattr(_backend_class(), "comm_split_count")


def options_for(given: Any, names: Names) -> Any:
    options = _backend_class().Options() if given is None else copy.deepcopy(given)
    options._timeout, options.group_name = NO_TIMEOUT, names.name
    options.global_ranks_in_group = list(names.members)
    return options


def own_connection(store: Store) -> Store:
    """NCCL waits inside the store, which holds up all other requests on the same connection."""
    try:
        return store.clone()  # type: ignore[attr-defined, no-any-return]
    except RuntimeError as error:
        if isinstance(error, dist.DistError):
            raise
        return store  # One written in Python need not have the method.


def _in_a_group(backend: Any, store: Store, names: Names, device: int | None) -> Nccl:
    group: Any = dist.ProcessGroup(store, backend.rank(), backend.size())
    kind = dist.ProcessGroup.BackendType.NCCL
    if device is not None:  # The backend takes it from the group, and the rewritten one guesses without.
        group.bound_device_id = torch.device("cuda", device)
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, backend)
    group._set_group_name(names.name)
    group._set_group_desc(names.description)
    return Nccl(group, backend)


def new_nccl(store: Store, rank: int, names: Names, options: Any, device: int) -> Nccl:
    """It waits for no peer until its first call, or `connect`."""
    options = options_for(options, names)
    arguments = [store, rank, len(names.members), options]
    if _is_rewritten():  # Its constructor would connect.
        options.lazy_init = True
        arguments.append(torch.device("cuda", device))
    with environment.disarmed():
        backend = _backend_class()(*arguments)
    return _in_a_group(backend, store, names, device if _is_rewritten() else None)


def is_lazy(options: Any) -> bool:
    return bool(getattr(options, "lazy_init", False))


def connect(nccl: Nccl, device: int) -> None:
    """Blocks until all ranks have."""
    nccl.group.bound_device_id = nccl.backend.bound_device_id = torch.device("cuda", device)
    if _is_rewritten():  # While it is lazy, it ignores the request.
        nccl.backend.options.lazy_init = False
    nccl.backend.eager_connect_single_device(torch.device("cuda", device))


def split_nccl(
    parent: Nccl, device: int, store: Store, ranks: Sequence[int], names: Names, options: Any
) -> Nccl | None:
    """All ranks of a connected parent call this, and it blocks until they have. `ranks` is empty for none.

    The caller keeps the environment disarmed meanwhile: this thread may never return to restore it.
    """
    if not ranks:
        parent.backend.perform_nocolor_split(torch.device("cuda", device))
        return None
    options = options_for(options, names)
    if _is_rewritten():
        return _in_a_group(parent.backend.split(store, list(ranks), options), store, names, device)
    options.split_from, options.split_color = parent.backend, min(ranks)
    backend = _backend_class()(store, list(ranks).index(parent.backend.rank()), len(ranks), options)
    child = _in_a_group(backend, store, names, device)
    connect(child, device)
    return child


def has_failed(work: Any) -> bool:
    """To `is_completed`, a call that NCCL gave up on is complete too."""
    result = work.get_future_result()
    return bool(result.done() and result.value())


def error_of(nccl: Nccl) -> str:
    state = nccl.backend.get_error()
    return f"NCCL reports an asynchronous error ({state.name})" if int(state) else ""
