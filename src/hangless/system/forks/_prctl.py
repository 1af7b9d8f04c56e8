"""Settings of this process that only the `prctl` system call reaches."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_MM = 35
_PR_SET_MM_MAP = 14
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37

# `struct prctl_mm_map`: eleven addresses, the auxiliary vector and its size, and the executable's descriptor.
_MEMORY_MAP = struct.Struct("11QPIi")
# Where /proc/<pid>/stat has the bounds of the code and the data, and the starts of the heap and the stack.
# They are counted from the field after the command's name.
_BOUNDS_FIELDS = (23, 24, 42, 43, 44)
_STACK_FIELD = 25

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, *arguments: int) -> None:
    padded = [ctypes.c_ulong(argument) for argument in (*arguments, 0, 0, 0)[:4]]
    if _libc.prctl(option, *padded) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def signal_on_parent_death(number: int) -> None:
    """Have the kernel send this process the signal `number` when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, number)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Within this block, a descendant whose parent ends becomes a child of this process."""
    before = ctypes.c_int()
    _prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(before))
    try:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, before.value)


def show_as(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """Have /proc show this command line and environment for this process, which must have only one thread.

    Raises OSError on a kernel that was built without checkpoint and restore.
    """
    words = b"".join(os.fsencode(word) + b"\0" for word in command)
    text = words + b"".join(os.fsencode(f"{name}={value}\0") for name, value in environment.items())
    _libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t
    start = _libc.malloc(ctypes.c_size_t(len(text)))  # Never freed: the kernel reads it until the end.
    if not start:
        raise MemoryError
    ctypes.memmove(start, text, len(text))
    texts = (start, start + len(words), start + len(words), start + len(text))

    # The call sets all addresses at once, so the others are given as they are.
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    bounds = [int(fields[index]) for index in _BOUNDS_FIELDS]
    stack = int(fields[_STACK_FIELD])
    memory_map = ctypes.create_string_buffer(_MEMORY_MAP.size)
    given_heap_end = None
    while (heap_end := _libc.sbrk(ctypes.c_ssize_t(0))) != given_heap_end:  # These lines may move it.
        _MEMORY_MAP.pack_into(memory_map, 0, *bounds, heap_end, stack, *texts, 0, 0, -1)
        _prctl(_PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(memory_map), _MEMORY_MAP.size)
        given_heap_end = heap_end
