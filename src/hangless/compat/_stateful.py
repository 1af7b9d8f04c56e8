"""Reads and loads the state of objects for which `state_dict` and `load_state_dict` alone are not exact.

Each kind is looked up among the modules that the program has imported, so that nothing is imported here.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_loader(value: object) -> bool:
    return _is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader")


def _is_zero(value: object) -> bool:
    return _is_instance(value, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def layers_of_class(objects: Iterable[object], fsdp_class: str) -> list[Any]:
    """The modules in these objects that are of a class of `torch.distributed.fsdp`."""
    layers = (layer for each in objects if isinstance(each, torch.nn.Module) for layer in each.modules())
    return [layer for layer in layers if _is_instance(layer, "torch.distributed.fsdp", fsdp_class)]


def read_state(source: Any) -> Any:
    if _is_zero(source):
        # Its own `state_dict` needs a collective first. Each step copies its settings to the local optimizer.
        settings = [{key: group[key] for key in group if key != "params"} for group in source.param_groups]
        return {"local": source.optim.state_dict(), "settings": settings}
    if _is_loader(source):
        epochs = [sampler.epoch for sampler in _samplers_with_epochs(source)]
        return {"loader": source.state_dict(), "epochs": epochs}
    return source.state_dict()


def load_state(target: Any, state: Any) -> None:
    """Undoes `read_state`."""
    if _is_zero(target):
        _load_optimizer(target.optim, state["local"])
        for group, settings in zip(target.param_groups, state["settings"], strict=True):
            group.update(settings)
    elif _is_loader(target):
        # A distributed sampler's order depends on its epoch, which is in no `state_dict`.
        for sampler, epoch in zip(_samplers_with_epochs(target), state["epochs"], strict=False):
            sampler.set_epoch(epoch)
        _load_loader(target, state["loader"])
    elif isinstance(target, torch.optim.Optimizer):
        _load_optimizer(target, state)
    else:
        target.load_state_dict(state)


def _samplers_with_epochs(loader: Any) -> Iterator[Any]:
    for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        if hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), int):
            yield sampler


def _load_optimizer(optimizer: torch.optim.Optimizer, state: Any) -> None:
    """Torch casts the state to each parameter's dtype, which would round float32 master weights."""
    optimizer.load_state_dict(state)
    for saved_group, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        for index, parameter in zip(saved_group["params"], group["params"], strict=True):
            saved = state.get("state", {}).get(index)
            loaded = optimizer.state.get(parameter, {})
            for key, value in saved.items() if isinstance(saved, dict) else ():
                now = loaded.get(key)
                if (
                    isinstance(value, torch.Tensor)
                    and isinstance(now, torch.Tensor)
                    and now.dtype != value.dtype
                ):
                    loaded[key] = value.to(now.device)


def _load_loader(loader: Any, state: Any) -> None:
    """Makes the loader's iterator now, and moves any older one to its place."""
    old = getattr(loader, "_iterator", None)
    loader.load_state_dict(state)
    # This makes the iterator that the next `iter` returns. Making one draws from torch's generator, which
    # must happen before that is restored.
    loader.state_dict()
    if old is not None:
        # The program may hold the old one, from `batches = iter(loader)` before the loop. It would begin at
        # the first batch again. So the two trade contents, and the new object ends the old one's workers.
        new = loader._iterator
        old.__dict__, new.__dict__ = new.__dict__, old.__dict__
        loader._iterator = old
