"""Torch's own backends, made outside of any process group."""

from __future__ import annotations

import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat._world import Store

_internals: Any = torch._C._distributed_c10d


def new_gloo(store: Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    if not dist.is_gloo_available():
        raise RuntimeError("this build of torch has no Gloo, which carries the data between hosts")
    gloo = _internals.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = timeout
    options._threads = 0  # They serve only its collectives.
    return gloo(store, rank, size, options)


def stock_gloo_group(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    group: Any = dist.ProcessGroup(store, rank, size)
    backend, kind = (
        _internals.ProcessGroupGloo(store, rank, size, timeout),
        dist.ProcessGroup.BackendType.GLOO,
    )
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    return group


def never_destroy(thing: object) -> None:
    """A backend's destructor joins its threads, which a forked child does not have."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
