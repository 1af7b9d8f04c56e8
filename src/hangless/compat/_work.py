"""What a stock backend's handle tells of its call."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch.distributed as dist

_MESSAGE_TYPES = (12, 13, 14)  # SEND, RECV and RECVANYSOURCE, of c10d's `OpType`


def source_of(work: Any) -> int:
    """The rank whose message a finished receive from anyone has got."""
    return work._source_rank()  # type: ignore[no-any-return]


def is_message(work: Any) -> bool:
    return work._get_op_type() in _MESSAGE_TYPES


def may_be_collective(work: Any, numbers: Collection[int]) -> bool:
    """Whether the handle may be that of a stock collective with one of these numbers.

    Only a newer torch shows the number. An older one records all collectives, even of a group made by hand.
    """
    if type(work) is not dist.Work or is_message(work):
        return False
    try:
        return not hasattr(work, "_get_sequence_number") or work._get_sequence_number() in numbers
    except RuntimeError:  # This kind of handle has no number.
        return False
