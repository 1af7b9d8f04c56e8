"""The objects that a program gives to `steps`: reading their state, and putting a saved one back."""

from __future__ import annotations

import json
import mmap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hangless.compat._stateful import layers_of_class, load_state, read_state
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
        self._optimizers = [each for each in objects.values() if isinstance(each, torch.optim.Optimizer)]
        self._sharded = layers_of_class(objects.values(), "FSDPModule")
        # One rank may take a snapshot that another skips, so reading a state must not be a collective.
        if layers_of_class(objects.values(), "FullyShardedDataParallel"):
            raise TypeError(
                "hangless.steps cannot save a FullyShardedDataParallel, whose state_dict makes collective "
                "calls. Use fully_shard (FSDP2)."
            )

    def between_steps(self) -> None:
        """Does to the objects what reading their state would, so that it cannot matter which ranks read it.

        FSDP2 leaves a model gathered after an evaluation, and its `state_dict` shards it again. Only the
        ranks that had taken a snapshot would then gather it in the next step.
        """
        for layer in self._sharded:
            layer.reshard()

    def state(self) -> State:
        """The state now, with that of the random generators."""
        splitter = Splitter(self._meshes)
        states = {name: read_state(each) for name, each in self._objects.items()}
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
                _load_module(name, each, state)
            else:
                load_state(each, state)
        generators: dict[str, Any] = joiner.join(tree["generators"])
        return generators

    def _parameters(self) -> Iterator[torch.Tensor]:
        for each in self._objects.values():
            if isinstance(each, torch.nn.Module):
                yield from each.parameters()
        for optimizer in self._optimizers:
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


def _load_module(name: str, module: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    """Loads a module's state, or says how it differs. Torch would convert another dtype without a word."""
    current = module.state_dict()
    # Only parameters, since a module may give a buffer the saved shape as it loads. So may a lazy parameter.
    for key, parameter in module.named_parameters():
        if key in current and not torch.nn.parameter.is_lazy(parameter):
            there = _describe(saved.get(key))
            here = _describe(current[key])
            if there != here:
                raise UnusableSnapshotError(
                    f"it belongs to another model: {name}.{key} is {there} there, and {here} here"
                )
    try:
        module.load_state_dict(saved)
    except RuntimeError as error:
        heading, _, differences = str(error).partition("\n")
        if not heading.startswith("Error(s) in loading state_dict") or "exception occurred" in differences:
            raise  # It may not come again, as when memory has run out.
        first = differences.strip().splitlines()[0].strip(". ")
        raise UnusableSnapshotError(f"it belongs to another model, for {name} says: {first}") from None
