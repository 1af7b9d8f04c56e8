"""The ProcessGroup that torch and the user hold."""

from __future__ import annotations

import operator
import threading
import weakref
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hangless._options import Options
from hangless.c10d import NAME
from hangless.c10d._collectives import Collectives
from hangless.c10d._cuda_calls import CudaCalls
from hangless.c10d._gloo_on_gpus import GlooOnGpus
from hangless.compat import _cuda
from hangless.compat._nccl import NCCLS_OWN
from hangless.compat._runtime import hide_from_compiler
from hangless.compat._world import (
    HAS_PYTHON_BACKENDS,
    BackendBase,
    Store,
    install_backend,
    is_destroying_all,
    refusing_backend,
)
from hangless.group._factory import GroupFactory
from hangless.group._group import Group
from hangless.rank._errors import ArgumentError, CollectiveError


def check_timeout(timeout: object) -> timedelta:
    if not isinstance(timeout, timedelta):
        raise TypeError(f"hangless: timeout must be a datetime.timedelta, not {type(timeout).__name__}")
    if timeout < timedelta(0):
        raise ArgumentError(f"hangless: timeout must not be negative, but is {timeout.total_seconds():g} s")
    return timeout


class _Face(Collectives):
    """What a group and the backend inside it both answer to."""

    _factory: GroupFactory

    def getBackendName(self) -> str:
        """For C++, which would take a group named "gloo" to hold a real one."""
        return NAME

    def name(self) -> str:
        return self._group.takeover.name if self._group.takeover else NAME

    _get_backend_name = name

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(self._group.settings.timeout or check_timeout(timeout))

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._group.engine.comm.issued

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from the group's creation."""

    def shutdown(self) -> None:
        self._group.destroy()
        cuda = self._factory.cuda
        owed = cuda.async_errors.owed.pop(threading.get_ident(), None)
        if owed and not is_destroying_all():  # Another group has left garbage, and the program goes on.
            raise CollectiveError(owed)

    def abort(self) -> None:
        group = self._group
        if not group.context.forked:
            group.abort("the process group was aborted")
            group.supervised.await_verdict()
            group.close(group.context.departure("aborted the group"))


class _Backend(_Face, BackendBase):  # type: ignore[misc]
    """Serves calls that come through torch's dispatcher, where torch lets Python do so."""

    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, factory: GroupFactory, group: Group) -> None:
        if HAS_PYTHON_BACKENDS:
            BackendBase.__init__(self, group.rank, group.size)
        self._factory = factory
        self._group, self._unpacking = group, {}


class _GpuBackend(CudaCalls, _Backend):
    """What only NCCL's backend has is taken from there."""

    supports_coalescing = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_group":
            raise AttributeError(name)
        return getattr(self._gpu.communicator.get().backend, name)

    def eager_connect_single_device(self, device: torch.device) -> None:
        if not self._gpu.communicator.is_connected:
            self._gpu.connect(device.index, self._group.timeout_ns)


# From torch 2.14 a Python `Backend` has these itself, which would hide NCCL's.
for _name in NCCLS_OWN:
    setattr(_GpuBackend, _name, property(operator.methodcaller("__getattr__", _name)))


class ProcessGroupHangless(_Face, dist.ProcessGroup):  # type: ignore[misc]
    _is_hangless = True
    _backend_class = _Backend

    def __init__(self, factory: GroupFactory, group: Group, store: Store) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # type: ignore[call-arg]
        self._factory = factory
        self._group, self._store = group, store
        self._backend = self._backend_class(factory, group)
        self._unpacking = self._backend._unpacking
        self._devices = _devices_of(group)
        inner = self._backend if HAS_PYTHON_BACKENDS else refusing_backend(group.rank, group.size)
        install_backend(self, inner, self._devices)
        # A finalizer can run inside any lock, so it leaves the work to the watchdog.
        dropped = weakref.finalize(self, group.context.defer, partial(_drop, group))
        dropped.atexit = False

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type not in self._devices:
            raise RuntimeError(f"No backend type associated with device type {torch.device(device).type}")
        return self._backend

    def get_group_store(self) -> Store:
        return self._store

    def _is_idle(self) -> bool:
        return self._group.is_idle()


class ProcessGroupHanglessWithGpus(CudaCalls, ProcessGroupHangless):  # type: ignore[misc]
    """A class of its own, so that where there is no GPU no call pays for the choice."""

    _backend_class = _GpuBackend


class ProcessGroupHanglessAsGloo(GlooOnGpus, ProcessGroupHangless):  # type: ignore[misc]
    pass


def _devices_of(group: Group) -> tuple[str, ...]:
    """Torch picks among them for barriers and objects, so a stand-in has those of its stock backend."""
    if group.takeover:
        return tuple(group.takeover.by_device)
    return ("cpu", "cuda") if group.cuda else ("cpu",)


def new_process_group(
    factory: GroupFactory, group: Group, store: Store, device: torch.device | None = None
) -> ProcessGroupHangless:
    """With a GPU as `device`, NCCL connects now."""
    kind: type[ProcessGroupHangless] = ProcessGroupHangless
    if factory.cuda.has_gpus:
        kind = ProcessGroupHanglessWithGpus if group.cuda else ProcessGroupHanglessAsGloo
    front = kind(factory, group, store)
    if device is not None and device.type == "cuda" and group.cuda:
        front.bound_device_id = device
        try:
            front._backend.eager_connect_single_device(device)
        except BaseException as error:
            group.close(group.context.departure("gave up creating the group", error))
            raise
    return front


def as_options(options: Any) -> Any:
    """NCCL's own options are welcome wherever ours are."""
    return Options(backend_options=options) if _cuda.is_nccl_options(options) else options


def our_process_group(group: dist.ProcessGroup | None, function: str) -> ProcessGroupHangless:
    if group is None and not dist.is_initialized():
        raise ValueError(f"hangless.{function}: the default group has not been initialized")
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, ProcessGroupHangless):
        what = f'a group on "{chosen.name()}"' if isinstance(chosen, dist.ProcessGroup) else repr(chosen)
        raise ValueError(f"hangless.{function} needs a hangless group that this rank is in, not {what}")
    return chosen


def _drop(group: Group) -> None:
    group.close(group.context.departure("dropped the group"))


hide_from_compiler(_Face)
