"""A job's snapshot as Flight Recorder dumps, shaped like NCCL's so that every `torchfrtrace` reads them."""

from __future__ import annotations

import pickle
from collections.abc import Iterator

from hangless.importers._calls import DTYPES
from hangless.record._snapshot import (
    POINT_TO_POINT,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    State,
)

_FORMAT_VERSION = "2.10"
# The calls that NCCL records under another name than ours.
_TORCH_NAMES = {
    Kind.BARRIER: "all_reduce_barrier",
    Kind.SPLIT: "all_reduce_barrier",
    Kind.SPARSE_ALL_REDUCE: "all_reduce",
}
_TORCH_DTYPES = {ours: theirs for theirs, (ours, _) in DTYPES.items()}


def export_dumps(job: JobSnapshot) -> Iterator[tuple[int, bytes]]:
    """Yield each rank of which anything is known, with its dump as a pickle."""
    ranks = [rank for rank in job.ranks if rank.groups]
    views = {view.key: view for rank in ranks for view in rank.groups}
    names: dict[str, str] = {}
    taken: set[str] = set()
    for key, view in views.items():  # Our groups may share a name, and theirs may not.
        names[key] = f"{view.name}_{len(names)}" if view.name in taken else view.name
        taken.add(names[key])
    starts = _common_starts(ranks)
    for rank in ranks:
        own_views = {view.key: view for view in rank.groups if rank.rank in view.members}
        yield rank.rank, pickle.dumps(_dump(rank, own_views, views, names, starts), protocol=2)


def _common_starts(ranks: list[RankSnapshot]) -> dict[str, int]:
    """For each group, the first collective from which every rank's records have no gap.

    The dumps must begin there, because `torchfrtrace` pairs the ranks' calls by position.
    """
    starts: dict[str, int] = {}
    for rank in ranks:
        first: dict[str, int] = {}
        for call in reversed(rank.operations):
            if call.kind not in POINT_TO_POINT and first.get(call.group, call.seq + 1) == call.seq + 1:
                first[call.group] = call.seq
        for key, seq in first.items():
            starts[key] = max(starts.get(key, 0), seq)
    return starts


def _dump(
    rank: RankSnapshot,
    own_views: dict[str, Membership],
    views: dict[str, Membership],
    names: dict[str, str],
    starts: dict[str, int],
) -> dict[str, object]:
    """One rank's dump. `own_views` are its own groups, and `views` has one view of every group."""
    ids = {key: number for number, key in enumerate(own_views)}
    entries: list[dict[str, object]] = []
    seqs = dict.fromkeys(own_views, 0)
    for call in rank.operations:
        if call.group not in own_views or call.kind is Kind.CREATE:
            continue
        view = own_views[call.group]
        is_transfer = call.kind in POINT_TO_POINT
        if not is_transfer:
            seqs[call.group] = call.seq
        name = _call_name(rank.rank, view, call)
        if name and (is_transfer or call.seq >= starts[call.group]):
            identity = {
                "record_id": len(entries),
                "pg_id": ids[call.group],
                "process_group": (names[call.group], views[call.group].description),
                "collective_seq_id": seqs[call.group],
                "p2p_seq_id": call.seq if is_transfer else 0,
                "profiling_name": f"nccl:{name}",
                "is_p2p": is_transfer,
            }
            entries.append(identity | _details(call, len(view.members)))
    return {
        "version": _FORMAT_VERSION,
        "pg_config": {
            names[key]: {"name": names[key], "desc": views[key].description, "ranks": str(list(view.members))}
            for key, view in own_views.items()
        },
        "pg_status": {
            str(ids[key]): {
                "last_enqueued_collective": view.issued,
                "last_started_collective": view.issued,
                "last_completed_collective": view.completed,
            }
            for key, view in own_views.items()
        },
        "entries": entries,
    }


def _call_name(rank: int, view: Membership, call: Operation) -> str | None:
    """The call's name in a dump.

    It is None for a receive from any rank that was never matched, which the format cannot express.
    """
    if call.kind not in POINT_TO_POINT:
        return _TORCH_NAMES.get(call.kind, str(call.kind))
    peer = call.matched if call.peer is None else call.peer
    if peer is None or peer not in view.members:
        return None
    arrow = "->" if call.kind is Kind.SEND else "<-"
    return f"{call.kind} {view.members.index(rank)}{arrow}{view.members.index(peer)}"


def _details(call: Operation, size: int) -> dict[str, object]:
    """The fields of an entry that give its sizes, state and times, in a group of `size` ranks."""
    count = call.count
    dtype = _TORCH_DTYPES.get(call.dtype, call.dtype.capitalize() or "Float")
    if call.kind in _TORCH_NAMES:
        count = 1
    inputs = count * size if call.kind in (Kind.REDUCE_SCATTER, Kind.SCATTER) else count
    outputs = count * size if call.kind in (Kind.ALL_GATHER, Kind.GATHER) else count
    done = call.state is State.DONE
    site = call.site
    return {
        "op_id": call.id,
        "thread_id": "",
        "thread_name": "",
        "input_sizes": [[inputs]],
        "input_dtypes": [dtype],
        "output_sizes": [[outputs]],
        "output_dtypes": [dtype],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "time_created_ns": int(call.issued_at * 1e9),
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": int(call.finished_at * 1e9) if done else None,
        "timeout_ms": int(call.timeout * 1e3),
        "frames": [{"name": site.function, "filename": site.file, "line": site.line}] if site else [],
    }
