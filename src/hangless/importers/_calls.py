"""Translates the names of calls, dtypes and stack frames in torch's dumps and logs into those of hangless."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

from hangless.record._frames import is_library, sanitize
from hangless.record._snapshot import Frame, Kind, Site
from hangless.record._verdict import Word

MAX_RANKS = 2**18  # A rank number must be below this, so that a bad one cannot make us build a huge job.
MAX_STACK_DEPTH = 48  # How many of a stack's innermost frames are kept.


class _UnknownKind(Word):
    """Holds `UNNAMED`, which cannot be a member of `Kind` because that enum is part of the formats."""

    CALL = "a call"


UNNAMED = cast(Kind, _UnknownKind.CALL)
"""A call of which the input gives no kind that we know. It is compared with no other."""

# The first key that occurs in a call's name gives its kind, so "allreduce" must come before "reduce".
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

# Torch's name for each dtype, with our name and its size in bytes. The dtypes that are left out have one
# byte, and our name for them is torch's in lower case.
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

# The job ran on another machine, so its libraries are known by their paths' shape alone.
_LIBRARY_PATH = re.compile(
    r"(?:^|/)torch/|/lib/python3\.\d+t?/(?!(?:site|dist)-packages/)|\.(?:cpp|h|c|cc|so)$|^\?*$"
)


def kind_of(name: str) -> Kind:
    """The kind of a call with a name such as `_reduce_scatter_base` or `ALLREDUCE`, or else `UNNAMED`."""
    normalized = name.lower().replace("_", "")
    return next((kind for part, kind in _KINDS.items() if part in normalized), UNNAMED)


@lru_cache(maxsize=64)
def dtype_of(name: str) -> tuple[str, int]:
    """Our name and the size, from either spelling: `Float` or `torch.float32`."""
    normalized = name.strip().lower().removeprefix("torch.")
    known = (ours for theirs, ours in DTYPES.items() if normalized in (theirs.lower(), ours[0]))
    return next(known, (sanitize(normalized, 32), 1))


def digest(*values: object) -> int:
    """A hash of the values that, unlike `hash`, is the same in every process."""
    return zlib.crc32(ascii(values).encode())


def make_frame(file: str, line: int, function: str) -> Frame:
    """A stack frame from untrusted text, marked if it is a library's."""
    file = sanitize(file, 300)
    return Frame(
        file, line, sanitize(function, 200), is_library(file, ()) or bool(_LIBRARY_PATH.search(file))
    )


def site_of(frames: Sequence[Frame]) -> Site | None:
    """The call site: the innermost frame of the user's own code. `frames` are outermost first."""
    user_indices = [index for index, frame in enumerate(frames) if not frame.library]
    if not user_indices:
        return None
    frame = frames[user_indices[-1]]
    called = frames[user_indices[-1] + 1 :]
    # Anything between the user's line and c10d, such as DDP, means that torch made the call.
    by_torch = any("c10d" not in inner.file and "typing_extensions" not in inner.file for inner in called)
    return Site(frame.file, frame.line, frame.function, by_torch)
