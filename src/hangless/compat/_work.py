"""What a stock backend's handle tells of its call."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from hangless.compat._recorder import HAS_HOOK
from hangless.system._threads import own_thread_names

_MESSAGE_TYPES = (12, 13, 14)  # SEND, RECV and RECVANYSOURCE, of c10d's `OpType`
# With NCCL's, these are the backends whose handles cannot be mistaken for those of a recorded call.
_KNOWN_BACKENDS = ("gloo", "hangless", "fake")
_GLOO_WORKER = b"pt_gloo_runloop"


def source_of(work: Any) -> int:
    """The rank whose message a finished receive from anyone has got."""
    return work._source_rank()  # type: ignore[no-any-return]


def is_message(work: Any) -> bool:
    return work._get_op_type() in _MESSAGE_TYPES


def is_recorded_collective(work: Any) -> bool:
    """Whether the handle must be that of a collective which a Flight Recorder has. Any thread may ask."""
    if type(work) is not dist.Work or is_message(work):
        return False
    world: Any = c10d._world
    configs = dict(world.pg_backend_config)
    names = {pair.rpartition(":")[2] for config in configs.values() for pair in config.split(",")}
    if not all(name in _KNOWN_BACKENDS or name.startswith("nccl") for name in names):
        return False
    # A hook is only on the groups that torch has made. Nothing but its threads shows one made by hand.
    return not HAS_HOOK or own_thread_names().count(_GLOO_WORKER) == sum(map(_gloo_workers, configs))


def _gloo_workers(group: dist.ProcessGroup) -> int:
    if type(group) is not dist.ProcessGroup or torch.device("cpu") not in group._device_types:
        return 0
    backend: Any = group._get_backend(torch.device("cpu"))
    return backend.options._threads if type(backend).__name__ == "ProcessGroupGloo" else 0
