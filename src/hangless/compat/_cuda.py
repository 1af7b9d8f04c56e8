"""CUDA streams, events and graph capture, and torch's NCCL backend in both of its generations."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hangless.compat._world import Store

# Torch's watchdog reads these when a backend is made. With them it only tidies up and notes errors.
_DISARMED = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_FR_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_TEARDOWN_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
}
# As long as a timeout can be where torch counts its milliseconds in 32 bits.
NO_TIMEOUT = timedelta(days=24)
_environment = threading.RLock()


def has_gpus() -> bool:
    """Leaves CUDA uninitialised, so the program may still fork."""
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def current_device() -> int:
    return torch.cuda.current_device()


def current_stream(device: int) -> Any:
    return torch.cuda.current_stream(device)


def new_event() -> Any:
    return torch.cuda.Event()


def is_capturing() -> bool:
    """Whether this thread's current stream is being recorded into a graph."""
    return torch.cuda.is_current_stream_capturing()


def on_stream(stream: Any) -> contextlib.AbstractContextManager[object]:
    """For a thread of ours. It makes the stream's device current too."""
    torch.cuda.set_device(stream.device)
    return torch.cuda.stream(stream)


def token(device: int) -> torch.Tensor:
    return torch.zeros(1, device=torch.device("cuda", device))


class Captures:
    """While any thread records a graph, to query an event from another would ruin the recording."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.under_way = self.ever = 0

    def counting(self, method: Callable[..., Any], begins: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted(*args: Any, **named: Any) -> Any:
            with self.lock:  # Waits for a query that has begun.
                self.under_way += begins
                self.ever += begins
            is_over = True
            try:
                result = method(*args, **named)
                is_over = not begins
                return result
            finally:
                with self.lock:
                    self.under_way = max(0, self.under_way - is_over)

        return counted


@functools.cache
def captures() -> Captures:
    known, graph = Captures(), torch.cuda.CUDAGraph
    graph.capture_begin = known.counting(graph.capture_begin, True)  # type: ignore[method-assign]
    graph.capture_end = known.counting(graph.capture_end, False)  # type: ignore[method-assign]
    return known


class Nccl(NamedTuple):
    group: Any
    """A stock process group around the backend, so that calls take the path they take without us."""
    backend: Any


def is_nccl_options(options: object) -> bool:
    return dist.is_nccl_available() and isinstance(options, _nccl_class().Options)


def _nccl_class() -> Any:
    return dist.ProcessGroupNCCL


def _options_for(given: Any, name: str, members: Sequence[int]) -> Any:
    options = _nccl_class().Options() if given is None else copy.deepcopy(given)
    options._timeout, options.group_name, options.global_ranks_in_group = NO_TIMEOUT, name, list(members)
    return options


@contextlib.contextmanager
def _disarmed() -> Iterator[None]:
    with _environment:
        before = {name: os.environ.get(name) for name in _DISARMED}
        os.environ.update(_DISARMED)
    try:
        yield
    finally:
        with _environment:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def users_variable(name: str) -> str:
    """What the user has set, and not what `_disarmed` may have put in its place for a moment."""
    with _environment:
        return os.environ.get(name, "").strip().lower()


def _in_a_group(backend: Any, store: Store, name: str) -> Nccl:
    group: Any = dist.ProcessGroup(store, backend.rank(), backend.size())
    kind = dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, backend)
    group._set_group_name(name)
    return Nccl(group, backend)


def new_nccl(store: Store, rank: int, members: Sequence[int], name: str, options: Any) -> Nccl:
    """It connects at its first call, or in `connect`."""
    with _environment, _disarmed():
        backend = _nccl_class()(store, rank, len(members), _options_for(options, name, members))
    return _in_a_group(backend, store, name)


def connect(nccl: Nccl, device: int) -> None:
    """Blocks until all ranks have."""
    nccl.group.bound_device_id = torch.device("cuda", device)
    nccl.backend.eager_connect_single_device(torch.device("cuda", device))


def split_nccl(
    parent: Nccl,
    device: int,
    store: Store,
    ranks: Sequence[int],
    members: Sequence[int],
    name: str,
    options: Any,
) -> Nccl | None:
    """All ranks of a connected parent call this, and it blocks until they have. `ranks` is empty for none."""
    if not ranks:
        parent.backend.perform_nocolor_split(torch.device("cuda", device))
        return None
    options = _options_for(options, name, members)
    if hasattr(parent.backend, "comm_split_count"):  # The older backend.
        options.split_from, options.split_color = parent.backend, zlib.crc32(name.encode()) >> 1
        with _environment, _disarmed():
            backend = _nccl_class()(store, list(ranks).index(parent.backend.rank()), len(ranks), options)
    else:
        with _disarmed():
            backend = parent.backend.split(store, list(ranks), options)
    child = _in_a_group(backend, store, name)
    connect(child, device)
    return child


def has_failed(work: Any) -> bool:
    """To `is_completed`, a call that NCCL gave up on is complete too."""
    result = work.get_future_result()
    return bool(result.done() and result.value())


def error_of(nccl: Nccl) -> str:
    state = nccl.backend.get_error()
    return f"NCCL reports an asynchronous error ({state.name})" if int(state) else ""
