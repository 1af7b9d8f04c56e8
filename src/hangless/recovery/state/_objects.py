"""The objects that a program gives to `steps`: reading their state, and putting a saved one back."""

from __future__ import annotations

import json
import mmap
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hangless.compat._loaders import load_state
from hangless.recovery._messages import UnusableSnapshotError
from hangless.recovery.state._generators import state_of_generators
from hangless.recovery.state._layout import TREE, tensors_in
from hangless.recovery.state._shards import Meshes
from hangless.recovery.state._tree import Joiner, Splitter


class State(NamedTuple):
    """What a snapshot is made from. The tensors are the program's own, and no copies."""

    tensors: dict[str, torch.Tensor]
    tree: bytes


def check_objects(objects: Mapping[str, Any]) -> None:
    """Raises TypeError for an object that has no state to save."""
    for name, each in objects.items():
        if not all(callable(getattr(each, method, None)) for method in ("state_dict", "load_state_dict")):
            advice = ""
            if isinstance(each, torch.utils.data.DataLoader):
                advice = " torchdata's StatefulDataLoader has both."
            elif name in ("snapshot_every", "snapshot_dir"):
                advice = f" To set that option, use the variable HANGLESS_{name.upper()}."
            raise TypeError(
                f"hangless.steps: {name} is a {type(each).__name__}, which has no state_dict and "
                f"load_state_dict.{advice}"
            )


class Objects:
    """The objects of one loop, by their keywords."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._meshes = Meshes()
        self.optimizers = [each for each in objects.values() if isinstance(each, torch.optim.Optimizer)]
        self._refuse_old_fsdp()

    def _refuse_old_fsdp(self) -> None:
        """Its `state_dict` is a collective, and one rank may take a snapshot that another skips."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for name, each in self._objects.items():
            layers = each.modules() if fsdp and isinstance(each, torch.nn.Module) else ()
            if fsdp and any(isinstance(layer, fsdp.FullyShardedDataParallel) for layer in layers):
                raise TypeError(
                    f"hangless.steps cannot save {name}: the state_dict of FullyShardedDataParallel makes "
                    "collective calls. Use fully_shard (FSDP2)."
                )

    def state(self) -> State:
        """The state now, with that of the random generators."""
        splitter = Splitter(self._meshes)
        states = {name: each.state_dict() for name, each in self._objects.items()}
        with torch.no_grad():
            tree = {
                "objects": {name: splitter.split(state, name) for name, state in states.items()},
                "kinds": {name: _kind(each) for name, each in self._objects.items()},
                "generators": splitter.split(state_of_generators(), "hangless.generators"),
            }
        return State(splitter.tensors, json.dumps(tree, check_circular=False, separators=(",", ":")).encode())

    def restore(self, snapshot: mmap.mmap) -> dict[str, Any]:
        """Loads a snapshot into the objects. Returns the generators' state, which must be restored last."""
        tensors = tensors_in(snapshot)
        tree = json.loads(tensors[TREE].numpy().tobytes())
        self._check_kinds(tree["kinds"])
        self._meshes.learn(self._parameters())
        joiner = Joiner(tensors, self._to_dtensor)
        for name, each in self._objects.items():
            state = joiner.join(tree["objects"][name])
            if isinstance(each, torch.nn.Module):
                _check_same_model(name, state, each.state_dict())
            load_state(each, state)
        generators: dict[str, Any] = joiner.join(tree["generators"])
        return generators

    def _parameters(self) -> Iterator[torch.Tensor]:
        for each in self._objects.values():
            if isinstance(each, torch.nn.Module):
                yield from each.parameters()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                yield from group["params"]

    def _to_dtensor(self, shard: torch.Tensor, description: list[Any]) -> torch.Tensor:
        if not self._meshes.knows(description):
            self.state()  # The mesh may be in an object of another kind. Reading the state finds it.
        return self._meshes.rebuild(shard, description)

    def _check_kinds(self, saved: Mapping[str, str]) -> None:
        if saved.keys() != self._objects.keys():
            raise UnusableSnapshotError(
                f"it holds {', '.join(saved) or 'no objects'}, "
                f"but steps was given {', '.join(self._objects) or 'none'}"
            )
        for name, each in self._objects.items():
            if saved[name] != _kind(each):
                raise UnusableSnapshotError(
                    f"it belongs to another model: its {name} is {saved[name] or 'no optimizer'}, "
                    f"and this one is {_kind(each) or 'no optimizer'}"
                )


def _kind(each: object) -> str:
    """Describes an optimizer, which would load the state of another kind without a word. Else it is empty."""
    if not isinstance(each, torch.optim.Optimizer):
        return ""
    sizes = "+".join(str(len(group["params"])) for group in each.param_groups)
    return f"{type(each).__name__} of {sizes} tensors"


def _describe(value: object) -> str:
    if value is None:
        return "missing"
    if not isinstance(value, torch.Tensor):
        return "no tensor"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _check_same_model(name: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Compares the names, shapes and dtypes of a module's tensors, before any of them is overwritten."""
    for key in {**current, **saved}:
        now: Any = current.get(key)
        if torch.nn.parameter.is_lazy(now):  # It takes its shape from the snapshot.
            continue
        if _describe(saved.get(key)) != _describe(now):
            raise UnusableSnapshotError(
                f"it belongs to another model: {name}.{key} is {_describe(saved.get(key))} there, "
                f"and {_describe(now)} here"
            )
