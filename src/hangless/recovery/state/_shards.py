"""DTensors in a snapshot. Each rank saves its own shard, and puts it back into the new process's mesh."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from hangless.recovery._messages import UnusableSnapshotError


def is_dtensor(value: object) -> bool:
    """It does not import DTensor, which takes a second. Without that import there can be none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class Meshes:
    """The meshes and placements of this process, by names that are the same in every start of the program."""

    def __init__(self) -> None:
        self._meshes: dict[str, Any] = {}
        self._placements: dict[str, Any] = {}
        self._names: dict[Any, str] = {}

    def describe(self, tensor: Any) -> list[Any]:
        """What `rebuild` needs besides the shard. From now on it knows this tensor's mesh and placements."""
        mesh = tensor.device_mesh
        if mesh not in self._names:
            ranks = zlib.crc32(repr(mesh.mesh.tolist()).encode())
            self._names[mesh] = f"{mesh.device_type} {tuple(mesh.shape)} {mesh.mesh_dim_names} {ranks:08x}"
            self._meshes[self._names[mesh]] = mesh
        placements = [repr(placement) for placement in tensor.placements]
        self._placements.update(zip(placements, tensor.placements, strict=True))
        return [self._names[mesh], placements, tensor.shape, tensor.stride()]

    def learn(self, tensors: Iterable[object]) -> None:
        for tensor in filter(is_dtensor, tensors):
            self.describe(tensor)

    def knows(self, description: list[Any]) -> bool:
        return description[0] in self._meshes

    def rebuild(self, shard: torch.Tensor, description: list[Any]) -> torch.Tensor:
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        mesh, placements, shape, strides = description
        # An optimizer's state may be placed otherwise than any parameter.
        plain = [Replicate(), Partial(), *map(Shard, range(len(shape)))]
        known = {repr(placement): placement for placement in plain} | self._placements
        if mesh not in self._meshes or not known.keys() >= set(placements):
            raise UnusableSnapshotError(
                f"it has a tensor that is placed as {', '.join(placements)} on the mesh "
                f"{mesh.rpartition(' ')[0]}, and this model has none that is"
            )
        return DTensor.from_local(
            shard,
            self._meshes[mesh],
            [known[placement] for placement in placements],
            shape=torch.Size(shape),
            stride=tuple(strides),
        )
