"""Torch's Flight Recorders, as a running rank reads them. Each kind of backend has one for the process."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hangless._options import TRUE_WORDS, torchs_buffer_size
from hangless.system._threads import own_thread_names

_internals: Any = torch._C._distributed_c10d

# By the backend's class, since "nccl" names the older one up to torch 2.14 and the newer one after that.
_RECORDER_NAMES = {
    "ProcessGroupGloo": "gloo",
    "ProcessGroupNCCL": "nccl",
    "ProcessGroupNCCL2": "nccl2",
    "ProcessGroupNCCLLazy": "nccl-lazy",
}
HAS_HOOK = "backend" in (getattr(getattr(_internals, "_dump_fr_trace_json", None), "__doc__", None) or "")
"""Whether a hook on the group records the calls, for every backend but the older NCCL."""
# A dump takes about 25 microseconds and 4 KB of memory for each entry.
_MAX_ENTRIES = 100_000
_CAPTURE_MODE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class UnwatchableError(Exception):
    """A group cannot be watched. The text says why, for the user."""


class _String(ctypes.Structure):
    """A `std::string` of libstdc++. Only one of up to 15 bytes is kept inside it, and no dump is so short."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2))


class Recorder:
    """One Flight Recorder."""

    def __init__(self, name: str) -> None:
        """Raises UnwatchableError if it is turned off, or cannot be read safely."""
        self.name = name
        self.is_on_streams = name != "gloo"
        self.is_hook = HAS_HOOK and name != "nccl"
        """If so, a call that has failed looks like one that is pending. On Gloo it otherwise looks done."""
        _check_settings(name)
        self._backend = {"backend": name} if self.is_hook else {}
        prefix = "_dump_nccl_trace" if name == "nccl" else "_dump_fr_trace"
        if not hasattr(_internals, f"{prefix}_json") or (name not in ("gloo", "nccl") and not HAS_HOOK):
            raise UnwatchableError(
                f"torch {torch.__version__} has no Flight Recorder for {name} that it knows"
            )
        self._dump_json = getattr(_internals, f"{prefix}_json")
        self._dump_pickle = getattr(_internals, prefix)
        self._with_gil = self._native_dump(ctypes.PyDLL)
        self._without_gil = self._native_dump(ctypes.CDLL)

    def _native_dump(self, load: Callable[[str], ctypes.CDLL]) -> Callable[[bool], bytes] | None:
        """The C++ function behind `_dump_json`, with or without the GIL. None if this torch lacks it."""
        library, symbol = "libtorch_cpu.so", "_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb"
        if self.name == "nccl":
            library, symbol = "libtorch_cuda.so", "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb"
        elif self.is_hook:
            symbol = "_ZN4c10d18dump_fr_trace_jsonEbbRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
        try:
            loaded = load(str(Path(torch.__path__[0], "lib", library)))
            function = loaded[symbol]
            delete = loaded["_ZdlPv"]  # operator delete
        except (OSError, AttributeError):
            return None
        function.restype = _String
        delete.restype = None
        name = ctypes.create_string_buffer(self.name.encode())

        def dump(with_entries: bool) -> bytes:
            backend = _String(ctypes.addressof(name), len(name.value))
            more = [ctypes.byref(backend)] if self.is_hook else []
            text = function(ctypes.c_bool(with_entries), ctypes.c_bool(False), *more)
            try:
                return ctypes.string_at(text.data, text.size)
            finally:
                delete(ctypes.c_void_p(text.data))

        return dump

    def counters(self) -> bytes:
        """The JSON of a dump without entries. It makes no CUDA call and takes no lock.

        Torch adds a group to the table of counters, unlocked, just after its first call has let go of the
        GIL. So the table is read with the GIL held.
        """
        return self._with_gil(False) if self._with_gil else self._dump_json(False, False, **self._backend)

    def entries(self) -> bytes:
        """The JSON of a whole dump, without lines. It takes tens of milliseconds, and may block."""
        self._prepare_thread()
        # A C++ exception would end the process here, and torch throws one on a name that is not UTF-8.
        if self._without_gil and _are_thread_names_text():
            return self._without_gil(True)
        return self._dump_json(True, False, **self._backend)  # type: ignore[no-any-return]

    @property
    def has_cheap_lines(self) -> bool:
        """Whether `entries_with_lines` is quick. Otherwise it first imports Inductor, which takes seconds."""
        return "torch._inductor" in sys.modules

    def entries_with_lines(self) -> bytes:
        """The pickle of a dump with each call's stack. It holds the GIL throughout."""
        self._prepare_thread()
        return self._dump_pickle(True, True, True, **self._backend)  # type: ignore[no-any-return]

    def _prepare_thread(self) -> None:
        """The older NCCL backend's dump queries CUDA events, on the calling thread."""
        if self.name != "nccl" or not torch.cuda.is_initialized():
            return
        # On a thread with no device, a CUDA call would take memory for a context on the first GPU.
        native: Any = torch._C
        used = (each for each in range(torch.cuda.device_count()) if native._cuda_hasPrimaryContext(each))
        if (device := next(used, None)) is not None:
            torch.cuda.set_device(device)
        # Without this, a query would ruin a graph that another thread is capturing.
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        if status := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
            raise UnwatchableError(f"CUDA refused to change a thread's capture mode (error {status})")

    @property
    def is_older_nccl(self) -> bool:
        """If so, a call may begin or end and leave the counters as they were.

        Messages and collectives are numbered apart, but share the counters. And a call counts only once NCCL
        has taken it, which may first wait for the peers to connect.
        """
        return self.name == "nccl"

    @property
    def shows_starts(self) -> bool:
        """Whether an entry says that its stream has reached the call."""
        return self.name == "nccl" and _is_set("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG")


def _is_set(*variables: str) -> bool:
    return any(os.environ.get(variable, "").lower() in TRUE_WORDS for variable in variables)


def _check_settings(name: str) -> None:
    size = torchs_buffer_size(os.environ)
    if size == 0:
        raise UnwatchableError("the Flight Recorder is turned off. Unset TORCH_FR_BUFFER_SIZE")
    if size and size > _MAX_ENTRIES:
        raise UnwatchableError(
            f"the Flight Recorder is too large to read. Set TORCH_FR_BUFFER_SIZE to {_MAX_ENTRIES} or less"
        )
    if name == "nccl" and _is_set("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"):
        raise UnwatchableError("with TORCH_NCCL_BLOCKING_WAIT, the Flight Recorder shows no call's end")
    cache = "TORCH_NCCL_CUDA_EVENT_CACHE"
    if name == "nccl" and cache in os.environ and not _is_set(cache):
        raise UnwatchableError(f"with {cache} off, a dump could use an event that was just freed")


def _are_thread_names_text() -> bool:
    """Whether all threads' names are UTF-8. The kernel cuts a name after 15 bytes, even inside a letter."""
    try:
        b"\n".join(own_thread_names()).decode()
    except UnicodeError:
        return False
    return True


def backend_names(group: dist.ProcessGroup) -> dict[str, str]:
    """For each of a stock group's device types, the name of its backend's recorder.

    Raises UnwatchableError if the group has a backend that is neither Gloo nor NCCL.
    """
    classes = {device.type: type(group._get_backend(device)).__name__ for device in group._device_types}
    if "_ProcessGroupWrapper" in classes.values():
        raise UnwatchableError("with TORCH_DISTRIBUTED_DEBUG=DETAIL, ranks wait where nothing is recorded")
    if unknown := [name for name in classes.values() if name not in _RECORDER_NAMES]:
        raise UnwatchableError(f"it does not know the backend {unknown[0]}")
    return {device: _RECORDER_NAMES[name] for device, name in classes.items()}


@functools.cache
def recorder_named(name: str) -> Recorder:
    """The process's one reader of that recorder. Raises UnwatchableError."""
    return Recorder(name)


def share_one_count(recorders: Sequence[Recorder]) -> bool:
    """Whether the collectives of a group that has all these recorders are numbered together."""
    return sum(recorder.is_hook for recorder in recorders) > 1


def gloo_waits_for_members() -> bool:
    """Whether the creation of a Gloo group returns only once all members have begun it."""
    return not _is_set("TORCH_GLOO_LAZY_INIT")


def timeout_of(group: dist.ProcessGroup, device: str = "") -> timedelta:
    """The time after which a call on this stock group times out now, on this type of device or its first."""
    backend: Any = group._get_backend(torch.device(device) if device else group._device_types[0])
    return backend.options._timeout  # type: ignore[no-any-return]
