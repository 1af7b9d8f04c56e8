"""The wait-for graph, laid out as a column of boxes with arrows beside them, so that none crosses a box."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from hangless.cli.views._similar_ranks import Activity, SimilarRanks, short_name
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Need
from hangless.diagnosis.rules._mismatch import fingerprint
from hangless.record._snapshot import POINT_TO_POINT

# In pixels, and they must match `_page.css` and `_page.html`: a box with the gap below it, that gap, and the
# width of the strip for arrows on each side.
_ROW_HEIGHT = 68
_GAP = 10
_GUTTER = 96
# A box does not mention a wait of fewer seconds than this.
_MIN_SHOWN_WAIT = 0.1


class Box(NamedTuple):
    """One cluster of ranks in the graph. `style` is a CSS class, and the other fields are its texts."""

    ranks: str
    style: str
    doing: str
    detail: str
    outcome: str


class Arrow(NamedTuple):
    """A wait or a disagreement between two boxes, as a CSS class, an SVG path and a tooltip."""

    style: str
    path: str
    title: str


class Drawing(NamedTuple):
    """The whole graph, as the page's template takes it."""

    boxes: list[Box]
    downward: list[Arrow]
    """These are drawn on the left and the upward ones on the right, so that a cycle looks like one."""
    upward: list[Arrow]
    height: int


def draw_graph(job: JobIndex, clusters: list[SimilarRanks], culprits: Collection[int]) -> Drawing:
    """Lay out a box for each cluster, and an arrow for each wait or disagreement between them."""
    # Waiting ranks go above those that they wait for. Ranks that neither wait nor are awaited go last.
    bystanders = [cluster for cluster in clusters if not (cluster.waits or _is_awaited(cluster, clusters))]
    clusters = [cluster for cluster in reversed(clusters) if cluster not in bystanders] + bystanders
    row = {rank: index for index, cluster in enumerate(clusters) for rank in cluster.ranks}
    edges = dict.fromkeys(_disagreements(clusters), "disagrees")
    for index, cluster in enumerate(clusters):
        edges |= {(index, row[rank]): "waits" for rank in cluster.awaited if rank in row}
    names = [text.ranks(cluster.ranks) for cluster in clusters]
    downward: list[Arrow] = []
    upward: list[Arrow] = []
    for (start, end), style in sorted(edges.items()):
        title = f"{names[start]} {'→' if style == 'waits' else '≠'} {names[end]}"
        arrows = downward if end > start else upward
        arrows.append(Arrow(style, _path(start, end), title))
    disagreeing = {start for (start, _), style in edges.items() if style == "disagrees"}
    boxes = [_box(job, cluster, culprits, index in disagreeing) for index, cluster in enumerate(clusters)]
    return Drawing(boxes, downward, upward, len(boxes) * _ROW_HEIGHT - _GAP)


def _is_awaited(cluster: SimilarRanks, clusters: list[SimilarRanks]) -> bool:
    return any(not other.awaited.isdisjoint(cluster.ranks) for other in clusters)


def _disagreements(clusters: list[SimilarRanks]) -> Iterator[tuple[int, int]]:
    """The rows of each pair of clusters that are in one collective with calls that do not match."""
    sides: dict[Need, set[tuple[int, object]]] = {}
    for index, cluster in enumerate(clusters):
        for wait in cluster.waits:
            call = wait.call
            if call.kind not in POINT_TO_POINT:
                site = call.site if call.mismatch and call.sites_differ else None
                call_key = (fingerprint(call), site)
                sides.setdefault(wait.need, set()).add((index, call_key))
    for own in sides.values():
        if len({call_key for _, call_key in own}) > 1:
            rows = {index for index, _ in own}
            yield from ((a, b) for a in rows for b in rows if a != b)


def _path(start: int, end: int) -> str:
    """The SVG curve from the box in row `start` to that in row `end`. Longer arrows bend further out."""
    middle = (_ROW_HEIGHT - _GAP) // 2
    # Arrows leave and arrive on the sides of the middle that keep them apart.
    shift = 12 if end > start else -12
    y0 = start * _ROW_HEIGHT + middle + shift
    y1 = end * _ROW_HEIGHT + middle - shift
    reach = min(_GUTTER + 20, 36 + 14 * abs(end - start))
    if end > start:  # In the left gutter, whose right edge touches the boxes.
        x0 = _GUTTER
        x1 = _GUTTER - 2
        bend = _GUTTER - reach
    else:
        x0 = 0
        x1 = 2
        bend = reach
    return f"M{x0} {y0}C{bend} {y0} {bend} {y1} {x1} {y1}"


def _box(job: JobIndex, cluster: SimilarRanks, culprits: Collection[int], disagrees: bool) -> Box:
    where = " · ".join(filter(None, (cluster.place(job), cluster.line)))
    outcome = ""
    if cluster.waits:
        style = "waiting"
        doing = f"in {cluster.action}"
        detail = where
        outcome = "calls differ" if disagrees else "all have arrived"
        if cluster.awaited:
            outcome = f"waiting for {cluster.awaited_name}"
        longest = max(wait.waited for wait in cluster.waits)
        if longest >= _MIN_SHOWN_WAIT:
            doing += f" for {text.seconds(longest)}"
    else:
        style = "idle"
        doing = _describe_idle(job, cluster)
        detail = (
            f"last call: {cluster.action} · {where}".rstrip(" ·") if cluster.calls else "no call is known"
        )
    if any(rank in culprits for rank in cluster.ranks):
        style = "culprit"
    return Box(short_name(cluster.ranks), style, doing, detail, outcome)


def _describe_idle(job: JobIndex, cluster: SimilarRanks) -> str:
    """Say what ranks that are in no call are doing instead."""
    ranks = [job.rank(rank) for rank in cluster.ranks]
    if cluster.activity in (Activity.RUNNING, Activity.FAILED):
        stacks = (rank.stacks.threads[0].frames for rank in ranks if rank.stacks and rank.stacks.threads)
        lines = {next((frame for frame in reversed(frames) if not frame.library), None) for frames in stacks}
        return f"in no call, at {text.line(*lines)}" if len(lines) == 1 and any(lines) else "in no call"
    signals = {rank.death.signal if rank.death else None for rank in ranks}
    signal = signals.pop() if len(signals) == 1 else None
    if cluster.activity == Activity.DEAD and signal:
        return f"killed by {text.clean(signal, 20)}"
    return cluster.activity
