"""CUDA tensors in a group that has taken over from Gloo.

Gloo takes CUDA tensors too, even from ranks that share a GPU, which NCCL refuses. A program that relies on
that has to go on working under the takeover.
"""

from __future__ import annotations

import functools
from typing import Any

from hangless.c10d._collectives import Collectives
from hangless.compat import _backends, _world

_CALLS = (
    *("allreduce", "allreduce_sparse", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced", "gather_single", "gather_into_tensor"),
)


class GlooOnGpus(Collectives):
    """The mixin that gives collectives on CUDA tensors to a real Gloo. Those calls get no verdicts."""

    @functools.cached_property
    def _stock_gloo(self) -> Any:
        """The real Gloo group, which is made at the first call that needs it."""
        group = self._group
        store = _world.PrefixStore(f"{group.store.prefix}/gloo/{group.membership.key}", group.store.store())
        return _backends.stock_gloo_group(store, group.rank, group.size, group.timeout)


def _is_on_gpu(argument: object) -> bool:
    """Whether the argument is a CUDA tensor, or a list with one at any depth."""
    if isinstance(argument, list | tuple):
        return any(map(_is_on_gpu, argument))
    return getattr(argument, "is_cuda", False)


def _routed(name: str) -> Any:
    """The method `name`, which chooses between Gloo and our engine by the device of its tensors."""

    def method(self: GlooOnGpus, *args: Any, **named: Any) -> Any:
        if not _is_on_gpu([*args[:2], *named.values()]):
            return getattr(Collectives, name)(self, *args, **named)
        return getattr(self._stock_gloo, name)(*args, **named)

    return method


for _name in _CALLS:
    setattr(GlooOnGpus, _name, _routed(_name))
