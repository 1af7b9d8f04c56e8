"""Torch's names for calls, types and lines, as ours."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

from hangless.record._frames import is_library, sanitize
from hangless.record._snapshot import Frame, Kind, Site
from hangless.record._verdict import Word

MAX_RANKS = 2**18
MAX_STACK_DEPTH = 48


class _UnknownKind(Word):
    CALL = "a call"


UNNAMED = cast(Kind, _UnknownKind.CALL)
"""A call of which the input gives no kind that we know. It is compared with no other."""

# The first that is part of the name counts.
_KINDS = {
    "barrier": Kind.BARRIER,
    "sparse": Kind.SPARSE_ALL_REDUCE,
    "reducescatter": Kind.REDUCE_SCATTER,
    "allreduce": Kind.ALL_REDUCE,
    "allgather": Kind.ALL_GATHER,
    "alltoall": Kind.ALL_TO_ALL,
    "broadcast": Kind.BROADCAST,
    "reduce": Kind.REDUCE,
    "gather": Kind.GATHER,
    "scatter": Kind.SCATTER,
    "split": Kind.SPLIT,
    "send": Kind.SEND,
    "recv": Kind.RECV,
}

DTYPES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "UInt16": ("uint16", 2),
    "UInt32": ("uint32", 4),
    "UInt64": ("uint64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexHalf": ("complex32", 4),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}
"""With their sizes. The others are the types of one byte, and ours are their names in lower case."""

# The job ran on another machine, so its libraries are known by their paths' shape alone.
_LIBRARY_PATH = re.compile(
    r"(?:^|/)torch/|/lib/python3\.\d+t?/(?!(?:site|dist)-packages/)|\.(?:cpp|h|c|cc|so)$|^\?*$"
)


def kind_of(name: str) -> Kind:
    """From a name such as `_reduce_scatter_base` or `ALLREDUCE`."""
    normalized = name.lower().replace("_", "")
    return next((kind for part, kind in _KINDS.items() if part in normalized), UNNAMED)


@lru_cache(maxsize=64)
def dtype_of(name: str) -> tuple[str, int]:
    """Our name and the size, from either spelling: `Float` or `torch.float32`."""
    normalized = name.strip().lower().removeprefix("torch.")
    known = (ours for theirs, ours in DTYPES.items() if normalized in (theirs.lower(), ours[0]))
    return next(known, (sanitize(normalized, 32), 1))


def digest(*values: object) -> int:
    """Equal in every process, as `hash` is not."""
    return zlib.crc32(ascii(values).encode())


def make_frame(file: str, line: int, function: str) -> Frame:
    file = sanitize(file, 300)
    return Frame(
        file, line, sanitize(function, 200), is_library(file, ()) or bool(_LIBRARY_PATH.search(file))
    )


def site_of(frames: Sequence[Frame]) -> Site | None:
    """The innermost of the user's lines. Frames are outermost first."""
    user_indices = [index for index, frame in enumerate(frames) if not frame.library]
    if not user_indices:
        return None
    frame, called = frames[user_indices[-1]], frames[user_indices[-1] + 1 :]
    by_torch = any("c10d" not in inner.file and "typing_extensions" not in inner.file for inner in called)
    return Site(frame.file, frame.line, frame.function, by_torch)
