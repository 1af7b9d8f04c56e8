"""Where each tensor lies in a snapshot, whose bytes are those of a safetensors file.

The safetensors library only makes new files or `bytes`. A snapshot has to be copied into memory that is
already mapped, again and again, so the few lines of the header are written here.
"""

from __future__ import annotations

import json
import mmap
import struct
from collections.abc import Mapping
from typing import Any

import torch

from hangless.record._versions import check_version

VERSION = 1
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""The dtypes that every release of safetensors since 0.4 reads, with its names for them."""
TREE = "hangless.tree"
"""The name of the tensor of bytes that holds the tree."""
_HEADER_LENGTH = struct.Struct("<Q")
# The tree's length varies with the numbers in it. It is padded to whole pages, so the layout seldom changes.
_PAGE = 4096


def _in_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def signature_of(tensors: Mapping[str, torch.Tensor], tree: bytes) -> object:
    """A value that is equal for snapshots which can share a `Layout`."""
    return _in_pages(len(tree)), [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]


class Layout:
    """The header and the places for one set of tensors."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], tree: bytes) -> None:
        self._tree_size = _in_pages(len(tree))
        table: dict[str, Any] = {
            "__metadata__": {"format": "pt", "hangless_version": str(VERSION)},
            TREE: {"dtype": "U8", "shape": [self._tree_size], "data_offsets": [0, self._tree_size]},
        }
        end = self._tree_size
        # The format allows no gaps. With the widest elements first, every tensor is aligned all the same.
        for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].element_size()):
            begin = end
            end += tensor.numel() * tensor.element_size()
            table[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [begin, end]}
        text = json.dumps(table).encode()
        text = text.ljust(_in_pages(_HEADER_LENGTH.size + len(text)) - _HEADER_LENGTH.size)
        self._header = _HEADER_LENGTH.pack(len(text)) + text
        self._names = list(tensors)
        self.size = len(self._header) + end

    def prepare(self, memory: mmap.mmap) -> list[torch.Tensor]:
        """Writes the header, and returns the place of each tensor, in the order in which they were given."""
        memory[: len(self._header)] = self._header
        places = tensors_in(memory)
        return [places[name] for name in self._names]

    def write_tree(self, memory: mmap.mmap, tree: bytes) -> None:
        begin = len(self._header)
        memory[begin : begin + self._tree_size] = tree.ljust(self._tree_size)


def tensors_in(memory: mmap.mmap) -> dict[str, torch.Tensor]:
    """The tensors of a snapshot. They are views of `memory`, and keep it mapped."""
    (length,) = _HEADER_LENGTH.unpack_from(memory)
    data_at = _HEADER_LENGTH.size + length
    table = json.loads(memory[_HEADER_LENGTH.size : data_at])
    check_version("snapshot", int(table.pop("__metadata__")["hangless_version"]), VERSION)
    dtypes = {name: dtype for dtype, name in DTYPES.items()}
    data = torch.frombuffer(memory, dtype=torch.uint8, offset=data_at)
    return {
        name: data[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).view(entry["shape"])
        for name, entry in table.items()
    }
