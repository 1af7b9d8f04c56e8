"""Splits a state into its tensors and a *tree* of everything else, and joins them again.

The tree is JSON. None, a bool, a number or a string stands for itself. Every other value is a list that
begins with a tag. Torch's pytree would not do: it is several times slower, drops the `_metadata` of a
module's state, and leaves values such as sets and arrays to be pickled.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from hangless.recovery._messages import UnusableSnapshotError
from hangless.recovery.state._layout import DTYPES, TREE
from hangless.recovery.state._shards import Meshes, is_dtensor

_PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered dict": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
"""The functions that a `defaultdict` may have."""


def _class_name(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _find_class(name: str) -> Any:
    """A class of a module that the program has imported, or None. A snapshot must not cause an import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _is_plain_data(value: Any) -> bool:
    """Whether the bytes of this array or scalar are all there is to it."""
    has_more = isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap)
    return value.dtype.kind not in "OVT" and not has_more


def _bytes_of(array: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(array.flatten().view(np.uint8))


class Splitter:
    """Makes the trees of one snapshot, and collects their tensors without copying them."""

    def __init__(self, meshes: Meshes) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._meshes = meshes
        self._names: dict[object, str] = {}

    def split(self, value: Any, path: str) -> Any:
        """The tree of `value`. Its tensors are named by `path` and their keys, as in "model.head.weight"."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._tensor(value, path)
        tag = _TAGS.get(kind)
        if tag in _SEQUENCES:
            return [tag, self._items(value, path)]
        if tag in _MAPPINGS:
            # A module's state has the versions of its layers as an attribute.
            attributes = self._pairs(getattr(value, "__dict__", {}), path)
            return [tag, self._pairs(value, path), attributes]
        return self._rare(value, path)

    def _items(self, values: Any, path: str) -> list[Any]:
        return [
            value if type(value) in _PLAIN else self.split(value, f"{path}.{index}")
            for index, value in enumerate(values)
        ]

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[Any]:
        return [
            (
                key if type(key) in _PLAIN else self.split(key, path),
                value if type(value) in _PLAIN else self.split(value, f"{path}.{key}"),
            )
            for key, value in mapping.items()
        ]

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if tensor.layout is torch.sparse_coo:
            parts = self._items([tensor._indices(), tensor._values()], path)
            return ["sparse", parts, tensor.shape, tensor.is_coalesced()]
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise TypeError(
                f"hangless.steps cannot save {path}: it is neither a dense nor a sparse COO tensor"
            )
        if tensor.dtype not in DTYPES:
            data = tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)
            return ["tensor as bytes", self._tensor(data, path), str(tensor.dtype), tensor.shape]
        strides = None if tensor.is_contiguous() else tensor.stride()
        device = None if tensor.is_cpu else str(tensor.device)
        # Tied weights are stored once.
        identity = (tensor.data_ptr(), tensor.dtype, tensor.shape, strides, device)
        name = self._names.get(identity)
        if name is None:
            name = path
            while name in self.tensors or name == TREE:
                name += "'"
            self._names[identity] = name
            self.tensors[name] = tensor
        return ["tensor", name, device, strides]

    def _rare(self, value: Any, path: str) -> Any:
        kind = type(value)
        if is_dtensor(value):
            return ["dtensor", self.split(value.to_local(), path), self._meshes.describe(value)]
        if isinstance(value, np.ndarray | np.generic) and _is_plain_data(value):
            shape = value.shape if isinstance(value, np.ndarray) else None
            return ["numpy", self._tensor(_bytes_of(np.asarray(value)), path), value.dtype.str, shape]
        if kind is bytes:
            return ["bytes", self._tensor(_bytes_of(np.frombuffer(value, np.uint8)), path)]
        if kind is deque:
            return ["deque", self._items(value, path), value.maxlen]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return ["default dict", self._pairs(value, path), value.default_factory.__name__]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind in (torch.dtype, torch.device, PosixPath):
            return [kind.__name__, str(value)]
        if _find_class(_class_name(value)) is kind:
            if isinstance(value, Enum):
                return ["enum", _class_name(value), self.split(value.value, path)]
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                return ["named tuple", _class_name(value), self._items(value, path)]
            if dataclasses.is_dataclass(value):
                fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
                return ["dataclass", _class_name(value), self._pairs(fields, path)]
        raise TypeError(
            f"hangless.steps cannot save {path}, which is a {kind.__module__}.{kind.__qualname__}. "
            "A state_dict may hold tensors, arrays, numbers, strings, and containers of those."
        )


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise UnusableSnapshotError(f"it holds a {name}, which this torch does not have")
    return dtype


def _class(name: str, is_allowed: Callable[[type], bool]) -> Any:
    found = _find_class(name)
    if found is None or not is_allowed(found):
        raise UnusableSnapshotError(f"it holds a {name.replace(':', '.')}, which this program does not have")
    return found


class Joiner:
    """Undoes `Splitter`. It returns copies of the tensors, since an optimizer keeps what it is given."""

    def __init__(
        self, tensors: Mapping[str, torch.Tensor], to_dtensor: Callable[[torch.Tensor, Any], torch.Tensor]
    ) -> None:
        self._tensors = tensors
        self._to_dtensor = to_dtensor

    def join(self, tree: Any) -> Any:
        match tree:
            case ["tensor", name, device, strides]:
                return self._copy(self._tensors[name], device or "cpu", strides)
            case [tag, items] if tag in _SEQUENCES:
                return _SEQUENCES[tag](map(self.join, items))
            case [tag, pairs, attributes] if tag in _MAPPINGS:
                mapping = _MAPPINGS[tag](self._dict(pairs))
                if attributes:
                    vars(mapping).update(self._dict(attributes))
                return mapping
            case [*_]:
                return self._rare(tree)
        return tree

    def _dict(self, pairs: list[Any]) -> dict[Any, Any]:
        return {self.join(key): self.join(value) for key, value in pairs}

    @staticmethod
    def _copy(saved: torch.Tensor, device: str, strides: list[int] | None) -> torch.Tensor:
        """Keeps a format such as channels-last, which a fused optimizer needs its state to have."""
        like = saved if strides is None else torch.empty_strided(saved.shape, strides, device="meta")
        return torch.empty_like(like, dtype=saved.dtype, device=device).copy_(saved)

    def _rare(self, tree: list[Any]) -> Any:
        match tree:
            case ["dtensor", shard, description]:
                return self._to_dtensor(self.join(shard), description)
            case ["sparse", [indices, values], shape, is_coalesced]:
                return torch.sparse_coo_tensor(
                    self.join(indices),
                    self.join(values),
                    shape,
                    check_invariants=True,
                    is_coalesced=is_coalesced,
                )
            case ["tensor as bytes", data, dtype, shape]:
                return self.join(data).view(_dtype(dtype)).view(shape)
            case ["numpy", data, dtype, shape]:
                array = self.join(data).numpy().view(dtype)
                return array[0] if shape is None else array.reshape(shape)
            case ["bytes", data]:
                return self.join(data).numpy().tobytes()
            case ["deque", items, max_length]:
                return deque(map(self.join, items), max_length)
            case ["default dict", pairs, factory]:
                return defaultdict(_FACTORIES[factory], self._dict(pairs))
            case ["range", start, stop, step]:
                return range(start, stop, step)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["dtype", name]:
                return _dtype(name)
            case ["device", name]:
                return torch.device(name)
            case ["PosixPath", name]:
                return PosixPath(name)
            case ["enum", name, value]:
                return _class(name, lambda kind: issubclass(kind, Enum))(self.join(value))
            case ["named tuple", name, items]:
                return tuple.__new__(
                    _class(name, lambda kind: issubclass(kind, tuple)), map(self.join, items)
                )
            case ["dataclass", name, pairs]:
                # Without its constructor, so that no code of the class runs.
                instance: object = object.__new__(_class(name, dataclasses.is_dataclass))
                for field, value in self._dict(pairs).items():
                    object.__setattr__(instance, field, value)
                return instance
        raise UnusableSnapshotError(f"it holds a value of the unknown kind {tree[:1]}")
