"""Has the gathers of `torch.distributed.nn` compute their gradients on our groups as they do on NCCL."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.distributed as dist

from hangless.compat import _patches
from hangless.compat._imports import when_imported


class _DistOnNccl:
    """A view of torch.distributed in which every group's backend is NCCL."""

    def get_backend(self, group: object = None) -> str:
        return dist.Backend.NCCL

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)


def patch_gathers(backend: str) -> None:
    """Makes their backward passes take a group whose backend includes this name for one of NCCL's.

    The module is not imported for this: its functions would keep the default group of that moment for ever.
    """

    def install() -> None:
        for patch in (_patches.ALL_GATHER_BACKWARD, _patches.ALL_GATHER_BASE_BACKWARD):
            if getattr(patch.current(), "__closure__", True) is None:  # Else a library has wrapped it.
                patch.install(staticmethod(_as_on_nccl(patch.current(), backend)))

    when_imported(_patches.ALL_GATHER_BACKWARD.module, install)


def _as_on_nccl(original: FunctionType, backend: str) -> Callable[..., Any]:
    # Torch's own code, for which only the name `dist` means something else.
    on_nccl = FunctionType(original.__code__, original.__globals__ | {"dist": _DistOnNccl()})

    @functools.wraps(original)
    def backward(ctx: Any, *gradients: Any) -> Any:
        if backend in dist.get_backend(ctx.group):
            return on_nccl(ctx, *gradients)
        return original(ctx, *gradients)

    return backward
