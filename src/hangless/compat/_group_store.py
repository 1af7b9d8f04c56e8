"""Gives the C++ part of a `ProcessGroup` subclass its store, which symmetric memory reads from there.

Torch has a constructor that takes the store, but in older versions it cannot make a subclass, and the field
has no setter. There the store is moved over from a plain `ProcessGroup`, by exchanging the two pointers.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch.distributed as dist

from hangless.compat._world import HashStore, Store

_ProcessGroup: Any = dist.ProcessGroup
# The store is the first field, after the table of virtual methods and the reference counts.
_WORDS_SEARCHED = 6


def construct(group: dist.ProcessGroup, store: Store, rank: int, size: int) -> None:
    """Runs `ProcessGroup.__init__` on an instance of a subclass, and leaves it holding `store`."""
    if _can_construct_with_store():
        _ProcessGroup.__init__(group, store, rank, size)
        return
    _ProcessGroup.__init__(group, rank, size)
    index = _index_of_store()
    if index is not None:
        plain = _ProcessGroup(store, rank, size)
        source = _first_words(plain)
        pointer = source[index]
        # The reference changes owner, so its count stays right. Cleared first: it must never have two.
        source[index] = 0
        _first_words(group)[index] = pointer


@functools.cache
def _can_construct_with_store() -> bool:
    subclass = type("Subclass", (_ProcessGroup,), {})
    try:
        subclass(HashStore(), 0, 1)
    except TypeError:
        return False
    return True


def _first_words(group: Any) -> Any:
    """The start of the group's C++ object, as an array that can be written to while the group lives."""
    return (ctypes.c_size_t * _WORDS_SEARCHED).from_address(group._id())


@functools.cache
def _index_of_store() -> int | None:
    """Which word of a C++ group points to its store: the one that is 0 without, and varies with it."""
    store = HashStore()
    groups = [_ProcessGroup(0, 1), *(_ProcessGroup(each, 0, 1) for each in (store, store, HashStore()))]
    for index, (without, first, same, other) in enumerate(zip(*map(_first_words, groups), strict=True)):
        if without == 0 and first == same and len({0, first, other}) == 3:
            return index
    return None
