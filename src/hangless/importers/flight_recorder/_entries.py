"""Reads the entries of a Flight Recorder: which are calls, which of those have finished, and what each was.

Dumps on disk and the recorder of a watched rank both go through here.

A *batch* is a set of calls that torch has coalesced. The older NCCL backend writes an entry for each of them,
and then one that ends the batch.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from hangless.importers import _calls as calls
from hangless.importers.flight_recorder._format import Entry, RawFrame, Tensors
from hangless.record._snapshot import POINT_TO_POINT, Frame, Kind, Operation, State

# Matches names such as "nccl:all_reduce" and "nccl:send 0->1".
_PROFILING_NAME = re.compile(r"(?:([\w-]+):)?(\S*)(?: (\d{1,9})(?:->|<-)(\d{1,9}))?")
_ENDS_OF_BATCHES = ("coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")


class Name(NamedTuple):
    """The parts of an entry's name."""

    backend: str
    kind: Kind | None
    """None for the end of a batch."""
    own: int | None
    peer: int | None
    """With `own`, the two ranks of a send or receive, within the group."""


class Outcome(NamedTuple):
    """What became of one call."""

    position: int
    """That of its entry."""
    is_done: bool
    batch_end: Entry | None
    """The entry that has the call's state, if the call is part of a batch."""


@lru_cache(maxsize=4096)
def parse_name(profiling_name: str) -> Name:
    found = _PROFILING_NAME.match(profiling_name)
    assert found
    backend, name, own, peer = found.groups()
    kind = None if name in _ENDS_OF_BATCHES else calls.kind_of(name)
    return Name(backend or "", kind, int(own) if own else None, int(peer) if peer else None)


def seq_of(entry: Entry) -> int:
    """The number of the entry's collective in its group."""
    return entry.collective_seq_id or entry.seq_id


def outcomes(entries: Sequence[Entry]) -> list[Outcome]:
    """The calls among the entries of one group and backend, in order.

    It goes backwards, because a later entry can show that an earlier call has finished.
    """
    found: list[Outcome] = []
    batch_end: Entry | None = None
    last_seq = None
    later_call_done = False
    for position in reversed(range(len(entries))):
        entry = entries[position]
        backend, kind, _, _ = parse_name(entry.profiling_name)
        is_gloo = backend == "gloo"
        seq = seq_of(entry)
        done = entry.state == "completed" or (is_gloo and entry.retired)
        if kind is None:
            batch_end = entry
            continue
        # The calls of a batch have no state of their own: the entry that ends it has.
        numbers = seq, entry.p2p_seq_id
        if batch_end and not (done or entry.retired) and numbers == (seq_of(batch_end), batch_end.p2p_seq_id):
            done = batch_end.state == "completed"
        else:
            batch_end = None
        if kind not in POINT_TO_POINT:
            # A stream runs in order, so a call is done if a later one is. That matters for calls
            # that a CUDA graph captured, which are never marked.
            done = done or (later_call_done and not is_gloo)
            later_call_done = done
            if seq == last_seq and parse_name(entries[found[-1].position].profiling_name).kind is kind:
                found.pop()  # The first call of a batch stands for it.
            last_seq = seq
        found.append(Outcome(position, done, batch_end))
    return found[::-1]


def operation_of(entry: Entry, id: int, key: str, done: bool) -> Operation:
    """Translates one entry. Only now are its sizes, dtypes and frames validated.

    A call of an unknown kind becomes a barrier. A peer is a rank within the group.
    """
    _, kind, _, peer = parse_name(entry.profiling_name)
    if kind is None or kind is calls.UNNAMED:
        kind = Kind.BARRIER
    tensors = msgspec.convert(entry, Tensors, from_attributes=True, strict=False)
    inputs = _count_elements(tensors.input_sizes)
    outputs = _count_elements(tensors.output_sizes)
    takes_output = kind in (Kind.RECV, Kind.SCATTER, Kind.REDUCE_SCATTER) or not tensors.input_sizes
    count = outputs if takes_output and tensors.output_sizes else inputs
    name = next(iter(tensors.input_dtypes or tensors.output_dtypes), "")
    dtype, itemsize = calls.dtype_of(name)
    if kind is Kind.BARRIER:
        dtype = ""
        count = 0
    elif not name and (tensors.input_sizes or tensors.output_sizes):
        dtype = "numel"  # The dump has sizes but no dtypes.
    # The pieces of a list may be uneven; then only their total must agree.
    total = {Kind.ALL_GATHER: outputs * itemsize, Kind.REDUCE_SCATTER: inputs}.get(kind)
    return Operation(
        id=id,
        group=key,
        seq=entry.p2p_seq_id if kind in POINT_TO_POINT else seq_of(entry),
        kind=kind,
        state=State.DONE if done else State.PENDING,
        site=calls.site_of(frames_of(entry)),
        dtype=dtype,
        count=count,
        itemsize=itemsize,
        peer=peer if kind in POINT_TO_POINT else None,
        signature=0 if total is None else calls.digest(total),
        offered=outputs if kind is Kind.ALL_TO_ALL else 0,
        issued_at=entry.time_created_ns / 1e9,
        finished_at=(entry.time_discovered_completed_ns or 0) / 1e9 if done else 0.0,
        timeout=max(0, entry.timeout_ms) / 1e3,
        waiters=0 if done else 1,
    )


def _count_elements(sizes: list[list[int]]) -> int:
    """The elements in tensors of these shapes, capped so that the count of bytes fits 64 bits."""
    return min(abs(sum(map(math.prod, sizes))), 2**56)


def frames_of(entry: Entry) -> tuple[Frame, ...]:
    """The entry's stack, outermost first."""
    if not entry.frames:
        return ()
    innermost_first = msgspec.convert(entry.frames, list[RawFrame])[: calls.MAX_STACK_DEPTH]
    return tuple(map(_frame, reversed(innermost_first)))


@lru_cache(maxsize=4096)
def _frame(raw: RawFrame) -> Frame:
    return calls.make_frame(raw.filename, raw.line, raw.name)
