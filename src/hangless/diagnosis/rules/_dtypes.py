"""The warning for calls that copy bytes from a tensor of one dtype into a tensor of another.

Such a call works on Gloo and NCCL, and a program may mean it, so it never fails. On the CPU, the engines
compare dtypes and flag the call. On a CUDA stream nothing does, so all calls on record are compared here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis.model._job_index import LATE_RANK_TIMEOUT, JobIndex
from hangless.record._agreement import COPY_KINDS, RAW_DTYPES
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation, State
from hangless.record._verdict import Cause, Verdict

_Calls = list[tuple[int, Operation]]
"""Calls that exchange bytes, each after its rank. A rank that sends to itself is there twice."""

# Torch hands some calls a complex tensor as it is, and others its real view.
_REAL_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def dtype_warnings(job: JobIndex) -> list[Finding]:
    """One warning for each combination of lines and dtypes, however many calls and groups have it.

    They hold for a group that has failed too, since the garbage may be why it did.
    """
    flagged = [
        (rank.rank, call) for rank in job.ranks.values() for call in rank.operations if call.dtypes_differ
    ]
    warnings: dict[Hashable, Finding] = {}
    for calls in chain(_cpu_collectives(job, flagged), _messages(flagged), _cuda_collectives(job)):
        typed = [(rank, call) for rank, call in calls if call.dtype not in RAW_DTYPES]
        topic = frozenset((call.kind, call.dtype, call.site) for _, call in typed)
        if topic not in warnings and _are_at_odds(typed):
            _, first = typed[0]
            ranks = tuple(sorted({rank for rank, _ in typed}))
            verdict = Verdict(Cause.MISMATCH, (), _message(job, typed))
            warnings[topic] = Finding(Action.WARN, verdict, frozenset({first.group}), ranks, topic=topic)
    return list(warnings.values())


def _cpu_collectives(job: JobIndex, flagged: _Calls) -> Iterator[_Calls]:
    """The collectives that the engines have flagged."""
    places = dict.fromkeys((call.group, call.seq) for _, call in flagged if call.kind not in POINT_TO_POINT)
    return (list(job.calls[key][seq].items()) for key, seq in places if _has_all_calls(job, key, seq))


def _cuda_collectives(job: JobIndex) -> Iterator[_Calls]:
    """The copies on CUDA streams whose records differ in their dtypes, and in nothing that must agree."""
    for key in job.cuda_parts:
        for seq, calls in sorted(job.calls[key].items()):
            if len({call.dtype for call in calls.values()}) == 1:
                continue
            agree = len({(call.kind, call.tag) for call in calls.values()}) == 1
            if agree and _has_all_calls(job, key, seq):
                yield [(rank, call) for rank, call in calls.items() if call.kind in COPY_KINDS and call.count]


def _has_all_calls(job: JobIndex, key: str, seq: int) -> bool:
    """Whether all members have made this call, or have had their time to. The warning then names all."""
    calls = job.calls[key][seq]
    if job.now > max(call.issued_at for call in calls.values()) + LATE_RANK_TIMEOUT:
        return True
    gone = job.gone(key)
    return all(
        rank in calls or rank in gone or job.issued(rank, key) >= seq for rank in job.groups[key].members
    )


def _messages(flagged: _Calls) -> Iterator[_Calls]:
    """The flagged sends, each with its receive. Between two ranks, those of one tag match in order."""
    sends: dict[Hashable, _Calls] = defaultdict(list)
    receives: dict[Hashable, _Calls] = defaultdict(list)
    for rank, call in flagged:
        if call.kind is Kind.SEND:
            sends[call.group, rank, call.peer, call.tag, call.nbytes].append((rank, call))
        elif call.kind is Kind.RECV:
            receives[call.group, call.matched, rank, call.tag, call.offered].append((rank, call))
    for route, sent in sends.items():
        yield from map(list, zip(sent, receives[route], strict=False))


def _are_at_odds(typed: _Calls) -> bool:
    """Whether bytes pass between two of these calls that read them differently."""
    if len({_REAL_DTYPES.get(call.dtype, call.dtype) for _, call in typed}) < 2:
        return False
    if any(call.state is State.FAILED for _, call in typed):
        return False
    # In a call with a root, the other ranks exchange bytes only with that.
    _, first = typed[0]
    return first.peer is None or any(rank == first.peer for rank, _ in typed)


def _message(job: JobIndex, typed: _Calls) -> str:
    _, first = typed[0]
    sides = text.fold((index, call.dtype) for index, (_, call) in enumerate(typed))
    *others, last = sides
    what = "a send and its recv" if first.kind in POINT_TO_POINT else first.kind
    cells = evidence.cached_cells(lambda call: (str(call.kind), text.arguments(call), text.line(call.site)))
    # Each dtype gets a row first, so that none is crowded out of the table.
    rows = [typed[side[0]] for side in sides.values()] + typed
    return text.compose(
        f"ranks passed different dtypes to {what}: {', '.join(others)} and {last} "
        f"({evidence.place(job, first)})",
        text.table((rank, cells(call)) for rank, call in rows),
        [
            "Bytes are copied and not converted, so the values that arrive are probably garbage.",
            "Pass one dtype on all ranks. If the difference is meant, pass tensor.view(torch.uint8) instead.",
        ],
    )
