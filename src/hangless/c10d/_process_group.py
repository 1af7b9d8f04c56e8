"""The `ProcessGroup` that torch and the user hold, and the backend object inside it.

Torch reaches a group both ways: the functions of torch.distributed call the process group, while its
dispatcher and code that uses `_get_backend` call the backend. Both get their methods from the same mixins,
and act on the same `Group`.
"""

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
from hangless.compat import _cuda, _group_store
from hangless.compat._nccl import NCCL_ONLY_ATTRIBUTES, NO_TIMEOUT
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


def is_copied_from_nccl(timeout: object) -> bool:
    """Whether this is the timeout in NCCL's options, which torch reads there to learn the group's own."""
    # Torch rounds it to a float on its way to a new group.
    return isinstance(timeout, timedelta) and abs(timeout - NO_TIMEOUT) < timedelta(seconds=1)


class _GroupMixin(Collectives):
    """The methods, beyond the collectives, that a process group and its backend both have."""

    _factory: GroupFactory

    def getBackendName(self) -> str:
        """The name that C++ sees. It is always ours, since DDP casts anything named "gloo" to a real Gloo."""
        return NAME

    def name(self) -> str:
        """The name that Python sees, which in a takeover is the stock backend's."""
        return self._group.takeover.name if self._group.takeover else NAME

    _get_backend_name = name

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the timeout of later calls, unless the `timeout` option overrides it."""
        self._group.set_timeout(self._group.settings.timeout or check_timeout(timeout))

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._group.engine.comm.issued

    def _set_sequence_number_for_group(self) -> None:
        """Has nothing to do, because all ranks count their calls from the group's creation."""

    def shutdown(self) -> None:
        """Ends the group. `destroy_process_group` calls this."""
        self._group.destroy()
        cuda = self._factory.cuda
        owed = cuda.async_errors.owed.pop(threading.get_ident(), None)
        # Another group failed while this thread was destroying this one, and has left garbage in the outputs
        # of its CUDA calls. Unless all groups are ending, the program would go on and use them.
        if owed and not is_destroying_all():
            raise CollectiveError(owed)

    def abort(self) -> None:
        """Fails the group on all its ranks, and closes it on this one."""
        group = self._group
        if not group.context.forked:
            group.abort("the process group was aborted")
            group.supervised.await_verdict()
            group.close(group.context.departure("aborted the group"))


class _Backend(_GroupMixin, BackendBase):  # type: ignore[misc]
    """The backend inside a process group. From torch 2.14 it also serves the calls of torch's dispatcher."""

    supports_splitting = False
    supports_coalescing = False
    supports_time_estimate = False
    supports_shrinking = False

    def __init__(self, factory: GroupFactory, group: Group) -> None:
        if HAS_PYTHON_BACKENDS:
            BackendBase.__init__(self, group.rank, group.size)
        self._factory = factory
        self._group = group
        self._unpacking = {}


class _CudaBackend(CudaCalls, _Backend):
    """The backend of a group with a CUDA half. It takes any attribute that it lacks from NCCL's backend."""

    supports_coalescing = True
    supports_splitting = True
    """By `dist.split_group`. From torch 2.16, device meshes and pipelines ask before they call that."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_group":
            raise AttributeError(name)
        return self._cuda_half.communicator.attribute(name)

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda" and not self._cuda_half.communicator.is_connected:
            self._cuda_half.connect(device.index, self._group.timeout_ns)


# From torch 2.14 a Python `Backend` has these itself, which would hide NCCL's.
for _name in NCCL_ONLY_ATTRIBUTES:
    setattr(_CudaBackend, _name, property(operator.methodcaller("__getattr__", _name)))


class ProcessGroupHangless(_GroupMixin, dist.ProcessGroup):  # type: ignore[misc]
    """A process group of this backend, for CPU tensors. Its subclasses add CUDA tensors."""

    _is_hangless = True
    """Lets the wrappers in `_autoload` recognise the class without importing it."""
    _backend_class = _Backend
    if not HAS_PYTHON_BACKENDS:
        # Hides torch's setting from C++, whose all-gather would skip Python. It then uses the store.
        use_pg_for_symm_mem_rendezvous = False

    def __init__(self, factory: GroupFactory, group: Group, store: Store) -> None:
        _group_store.construct(self, store, group.rank, group.size)
        self._factory = factory
        self._group = group
        self._store = store
        self._backend = self._backend_class(factory, group)
        self._unpacking = self._backend._unpacking
        self._devices = _devices_of(group)
        inner = self._backend if HAS_PYTHON_BACKENDS else refusing_backend(group.rank, group.size)
        install_backend(self, inner, self._devices)
        # A finalizer can run while its thread holds any lock, so it leaves the closing to the watchdog.
        dropped = weakref.finalize(self, group.context.defer, partial(_close_dropped, group))
        dropped.atexit = False  # The job's own exit handler ends the groups that are left.

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type not in self._devices:
            raise RuntimeError(f"No backend type associated with device type {torch.device(device).type}")
        return self._backend

    def rank(self) -> int:
        """Every blocking send asks this. Torch's own method is slow: it first looks for an override."""
        return self._group.rank

    def get_group_store(self) -> Store:
        return self._store

    def _is_idle(self) -> bool:
        """Whether the group is healthy and has no call pending. The test harness looks for this method."""
        return self._group.is_idle()


class ProcessGroupHanglessWithGpus(CudaCalls, ProcessGroupHangless):  # type: ignore[misc]
    """A process group with a CUDA half. Being a subclass, it spares jobs without GPUs the test of devices."""

    _backend_class = _CudaBackend


class ProcessGroupHanglessAsGloo(GlooOnGpus, ProcessGroupHangless):  # type: ignore[misc]
    """A process group that has taken over from Gloo on a machine with GPUs."""


def _devices_of(group: Group) -> tuple[str, ...]:
    """The device types that the group claims.

    Torch picks among them for barriers and objects, so a takeover claims those of its stock backend.
    """
    if group.takeover:
        return tuple(group.takeover.by_device)
    return ("cpu", "cuda") if group.cuda else ("cpu",)


def new_process_group(
    factory: GroupFactory, group: Group, store: Store, device: torch.device | None = None
) -> ProcessGroupHangless:
    """Makes the process group for a group that has formed. With a GPU as `device`, NCCL connects now."""
    group_class: type[ProcessGroupHangless] = ProcessGroupHangless
    if factory.cuda.has_gpus:
        group_class = ProcessGroupHanglessWithGpus if group.cuda else ProcessGroupHanglessAsGloo
    process_group = group_class(factory, group, store)
    if device is not None and device.type == "cuda" and group.cuda:
        process_group.bound_device_id = device
        try:
            process_group._backend.eager_connect_single_device(device)
        except BaseException as error:
            group.close(group.context.departure("gave up creating the group", error))
            raise
    return process_group


def as_options(options: Any) -> Any:
    """Wraps NCCL's own options, which are accepted wherever ours are. Anything else is returned as it is."""
    return Options(backend_options=options) if _cuda.is_nccl_options(options) else options


def our_process_group(group: dist.ProcessGroup | None, function: str) -> ProcessGroupHangless:
    """Checks that the group given to the public `function` is one of ours. None means the default group."""
    if group is None and not dist.is_initialized():
        raise ValueError(f"hangless.{function}: the default group has not been initialized")
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, ProcessGroupHangless):
        what = f'a group on "{chosen.name()}"' if isinstance(chosen, dist.ProcessGroup) else repr(chosen)
        raise ValueError(f"hangless.{function} needs a hangless group that this rank is in, not {what}")
    return chosen


def _close_dropped(group: Group) -> None:
    """Closes a group whose process group was garbage-collected."""
    group.close(group.context.departure("dropped the group"))


hide_from_compiler(_GroupMixin)
