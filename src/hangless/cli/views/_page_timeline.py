"""The page's timelines: for each group, a table of its ranks against its last collectives.

Each marks the *divergence*: the first collective at which the ranks did not all do the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable
from typing import NamedTuple

from hangless.cli.views._similar_ranks import short_name
from hangless.diagnosis import _text as text
from hangless.diagnosis._evidence import lines_of
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.rules._mismatch import fingerprint
from hangless.record._snapshot import POINT_TO_POINT, REDUCTIONS, Operation, State
from hangless.record._traces import calling_line

_MAX_GROUPS = 3
_MAX_COLUMNS = 6
_MAX_ROWS = 10


class Column(NamedTuple):
    """One collective, as most ranks called it. `after_gap` says that those just before it are left out."""

    seq: int
    action: str
    line: str
    after_gap: bool


class Cell(NamedTuple):
    """What a row's ranks did at one collective. `style` is a CSS class."""

    style: str
    text: str
    line: str = ""


class Row(NamedTuple):
    """Ranks whose cells are all equal. `elsewhere` is the call outside this table that they wait in."""

    ranks: str
    culprit: bool
    cells: tuple[Cell, ...]
    elsewhere: Cell


class Timeline(NamedTuple):
    """One group's table, as the page's template takes it."""

    group: str
    noun: str
    """What this group's collectives are called, such as "operation"."""
    size: int
    columns: list[Column]
    rows: list[Row]
    hidden: str
    """Names the ranks whose rows did not fit."""
    diverges_at: int | None
    how: str
    """How the ranks diverge, or "" if they do not."""


def timelines(job: JobIndex, culprits: Collection[int], *, failed: bool) -> tuple[list[Timeline], int]:
    """Return the timelines of the most relevant groups, and how many other groups there are.

    If any group has a pending call, only such groups are shown. Those with a culprit come first, then the
    larger.
    """
    stuck = {call.group for calls in job.pending.values() for call in calls}

    def relevance_key(key: str) -> tuple[bool, bool, int]:
        members = job.groups[key].members
        return key not in stuck, not any(rank in culprits for rank in members), -len(members)

    keys = sorted(
        (key for key, view in job.groups.items() if view.members and job.calls[key]), key=relevance_key
    )
    shown = ([key for key in keys if key in stuck] or keys)[:_MAX_GROUPS]
    return [_timeline(job, key, culprits, failed) for key in shown], len(keys) - len(shown)


def _timeline(job: JobIndex, key: str, culprits: Collection[int], failed: bool) -> Timeline:
    view = job.groups[key]
    calls = job.calls[key]
    seqs = sorted(calls)
    at, how = _first_divergence(job, key, failed)
    shown = seqs[-_MAX_COLUMNS:]
    if at is not None and at < shown[0]:
        # Keep the divergence in view, with two calls before it and one after. The last calls fill the rest.
        index = seqs.index(at)
        early = seqs[max(0, index - 2) : index + 2]
        shown = sorted({*early, *seqs[len(early) - _MAX_COLUMNS :]})
    usual = {seq: _most_common_call(calls[seq]) for seq in shown}
    columns = [
        Column(seq, _action(call), text.line(call.site) if call.site else "", seq - 1 > before)
        for before, (seq, call) in zip([shown[0], *shown], usual.items(), strict=False)
    ]

    def row(rank: int) -> Row:
        cells = tuple(_cell(job, key, rank, call) for call in usual.values())
        return Row("", rank in culprits, cells, _elsewhere(job, key, rank))

    folded = text.fold((rank, row(rank)) for rank in view.members)
    kept = sorted(folded, key=lambda row: (not row.culprit, -len(folded[row])))
    rows = [
        row._replace(ranks=short_name(folded[row]))
        for row in sorted(kept[:_MAX_ROWS], key=folded.__getitem__)
    ]
    hidden = text.ranks(rank for row in kept[_MAX_ROWS:] for rank in folded[row]) if kept[_MAX_ROWS:] else ""
    return Timeline(text.group(view), text.operation(view), len(view.members), columns, rows, hidden, at, how)


def _action(call: Operation) -> str:
    return text.clean(text.action(call), 60)


def _call_key(call: Operation) -> Hashable:
    """What ranks must share for their calls to count as the same.

    The line counts only for reductions: any line may lead to a copy or a barrier, but reducing from different
    lines mixes unrelated values.
    """
    site = call.site if call.kind in REDUCTIONS and call.site and not call.site.by_torch else None
    if site is None:
        return fingerprint(call), None
    # Without the call_sites option, the user's line beneath a library may be known on some ranks only.
    return fingerprint(call), calling_line(site), call.sites_differ and (site.file, site.line)


def _most_common_call(calls: dict[int, Operation]) -> Operation:
    [(call_key, _)] = Counter(map(_call_key, calls.values())).most_common(1)
    return next(call for call in calls.values() if _call_key(call) == call_key)


def _first_divergence(job: JobIndex, key: str, failed: bool) -> tuple[int | None, str]:
    """The number of the group's first collective at which ranks diverge, and how they do."""
    for seq in sorted(job.calls[key]):
        if how := _divergence(job, key, seq, failed):
            return seq, how
    return None, ""


def _divergence(job: JobIndex, key: str, seq: int, failed: bool) -> str:
    """Say how the ranks diverge at this collective, or return "" if they do not."""
    calls = job.calls[key][seq]
    unfinished = any(call.state is not State.DONE for call in calls.values())
    if len(set(map(fingerprint, calls.values()))) > 1 or any(call.mismatch for call in calls.values()):
        return "the calls differ"
    if all(call.kind in REDUCTIONS for call in calls.values()) and len(lines_of(calls)) > 1:
        return "the ranks came from different lines"
    # In a healthy job, a rank that has not made the call may still make it.
    members = job.groups[key].members if unfinished and failed else ()
    late = [
        rank for rank in members if rank not in calls and job.issued(rank, key) < seq and _is_seen(job, rank)
    ]
    return f"{short_name(late)} did not make this call" if late else ""


def _is_seen(job: JobIndex, rank: int) -> bool:
    """Whether we have this rank's current record, so that a call missing from it was really not made."""
    return job.rank(rank).has_ledger and rank not in job.silences


def _cell(job: JobIndex, key: str, rank: int, usual: Operation) -> Cell:
    """Compare this rank's call with `usual`, the one that most ranks made at that place."""
    call = job.calls[key][usual.seq].get(rank)
    if call is None:
        if job.completed(rank, key) >= usual.seq:
            return Cell("done", "done")
        if job.issued(rank, key) >= usual.seq or not _is_seen(job, rank):
            return Cell("unknown", "unknown")
        return Cell("missing", "not called")
    has_own_line = call.site is not None and not call.site.by_torch
    if fingerprint(call) != fingerprint(usual) or (has_own_line and _call_key(call) != _call_key(usual)):
        return Cell("odd", _action(call), text.line(call.site) if call.site else "")
    return Cell(str(call.state), "waiting" if call.state is State.PENDING else str(call.state))


def _elsewhere(job: JobIndex, key: str, rank: int) -> Cell:
    """The cell for the pending call outside this table that the rank is in, if there is one."""
    for call in job.pending.get(rank, ()):
        if call.group != key or call.kind in POINT_TO_POINT:
            view = job.groups.get(call.group)
            group = text.group(view) if view else ""
            line = text.line(call.site) if call.site else group
            return Cell("pending", str(call.kind), line)
    return Cell("", "")
