"""Gloo takes CUDA tensors too, even from ranks that share a GPU. A group that stands in for it must."""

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
    """Those calls go to a real Gloo, made at the first of them. They get no verdicts."""

    @functools.cached_property
    def _stock(self) -> Any:
        group = self._group
        store = _world.PrefixStore(f"{group.store.prefix}/gloo/{group.membership.key}", group.store.store())
        return _backends.stock_gloo_group(store, group.rank, group.size, group.timeout)


def _is_on_gpu(thing: object) -> bool:
    return (
        any(map(_is_on_gpu, thing)) if isinstance(thing, list | tuple) else getattr(thing, "is_cuda", False)
    )


def _routed(name: str) -> Any:
    def method(self: GlooOnGpus, *args: Any, **named: Any) -> Any:
        if not _is_on_gpu([*args[:2], *named.values()]):
            return getattr(Collectives, name)(self, *args, **named)
        return getattr(self._stock, name)(*args, **named)

    return method


for _name in _CALLS:
    setattr(GlooOnGpus, _name, _routed(_name))
