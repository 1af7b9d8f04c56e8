"""Instances of torch's Gloo that hangless makes for itself, outside torch's registry of groups."""

from __future__ import annotations

import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat._world import Store

_internals: Any = torch._C._distributed_c10d


def new_gloo(store: Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A bare Gloo backend, for sends and receives between hosts. It waits until all ranks are connected."""
    if not dist.is_gloo_available():
        raise RuntimeError(
            "this build of torch has no Gloo, which carries the data between hosts. Use a build that has it."
        )
    gloo = _internals.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = timeout
    options._threads = 0  # Its worker threads serve only its collectives, which we do not use.
    return gloo(store, rank, size, options)


def stock_gloo_group(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A stock process group on Gloo, for both CPU and CUDA tensors."""
    group: Any = dist.ProcessGroup(store, rank, size)
    backend = _internals.ProcessGroupGloo(store, rank, size, timeout)
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    return group


def never_destroy(thing: object) -> None:
    """Leaks a reference on purpose. A backend's destructor joins its threads, which a forked child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
