"""Where a barrier runs on a machine with GPUs, and which stream it waits for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from hangless.compat import _cuda, _nccl
from hangless.group._group import Group
from hangless.group.cuda._stream_point import StreamPoint


def gpu_for_barrier(group: Group, opts: Any) -> int | None:
    """The GPU on which stock torch would run this barrier, or None if it is one for the CPU."""
    device = getattr(opts, "device", None)
    device_ids = getattr(opts, "device_ids", None)
    is_on_gpu = device.type == "cuda" if device else bool(group.takeover or device_ids)
    if not is_on_gpu:
        return None
    if device_ids:
        return int(device_ids[0])
    if device and device.index is not None:
        return int(device.index)
    used = _last_gpu(group)  # Not the current device, which many programs never set.
    return _nccl.guess_device(group.context.rank) if used is None else used


def work_before_barrier(group: Group) -> StreamPoint | None:
    """What a barrier on the CPU must also wait for, where the group stands in for NCCL: the current stream.

    The ranks cannot move the barrier to the GPU instead, since none knows whether the others use theirs.
    """
    # In a takeover, this barrier would be Gloo's, which waits for no stream.
    if group.takeover or group.context.forked:
        return None
    device = _last_gpu(group)
    if device is None and group.membership.name == getattr(dist.group.WORLD, "group_name", None):
        device = _cuda.device_in_use()
    return None if device is None or _cuda.is_capturing() else StreamPoint(group.supervised, device)


def _last_gpu(group: Group) -> int | None:
    return group.cuda.communicator.device if group.cuda else None
