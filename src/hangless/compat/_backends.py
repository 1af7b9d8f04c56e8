"""Instances of torch's Gloo that hangless makes for itself, outside torch's registry of groups."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat._world import Store

_internals: Any = torch._C._distributed_c10d
# In C++, an object points this far into the virtual table of its class.
_VIRTUAL_TABLE_OFFSET = 2 * ctypes.sizeof(ctypes.c_void_p)


def new_gloo(store: Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A bare Gloo backend, for sends and receives between hosts. It waits until all ranks are connected."""
    if not dist.is_gloo_available():
        raise RuntimeError(
            "this build of torch has no Gloo, which carries the data between hosts. Use a build that has it."
        )
    _transfer_aborts()  # Now, because it takes the loader's lock, and teardown may not wait for that.
    gloo = _internals.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = timeout
    options._threads = 0  # Its worker threads serve only its collectives, which we do not use.
    return gloo(store, rank, size, options)


@functools.cache
def _transfer_aborts() -> dict[int, Callable[[int], None]]:
    """The C++ `abort` of Gloo's sends and of its receives, by the word that such an object begins with."""
    aborts: dict[int, Callable[[int], None]] = {}
    with contextlib.suppress(OSError, AttributeError, ValueError):  # This torch does not export them.
        library = ctypes.CDLL(str(Path(torch.__path__[0], "lib", "libtorch_cpu.so")))
        for name in ("4c10d16ProcessGroupGloo8SendWork", "4c10d16ProcessGroupGloo8RecvWork"):
            table = ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTVN{name}E"))
            # It keeps the GIL: the call is short, and taking the GIL back could cost milliseconds each time.
            abort = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"_ZN{name}5abortEv", library))
            aborts[table + _VIRTUAL_TABLE_OFFSET] = abort
    return aborts


def interrupt_transfer(work: object) -> bool:
    """Makes the present or next `wait` of a Gloo send or receive return False. Returns whether it could.

    Torch does not offer `Work::abort` to Python. It is called only on an object that is laid out as expected.
    """
    if not any(base.__name__ == "pybind11_object" for base in type(work).__mro__):
        return False
    # After Python's header, pybind11 keeps the address of the C++ object, and then its smart pointer.
    address, holder = (ctypes.c_size_t * 2).from_address(id(work) + object.__basicsize__)
    if not address or address != holder:
        return False
    abort = _transfer_aborts().get(ctypes.c_size_t.from_address(address).value)
    if abort:
        abort(address)
    return abort is not None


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
