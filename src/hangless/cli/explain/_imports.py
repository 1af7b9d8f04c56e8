"""Reads the dumps, or else the logs, of a job that did not use hangless."""

from __future__ import annotations

import codecs
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hangless.cli._terminal import CommandError
from hangless.cli.explain._progress import progress
from hangless.cli.explain._search import Found, reason
from hangless.cli.explain._source import Sort, Source
from hangless.diagnosis import _text as text
from hangless.importers._result import Result
from hangless.importers.flight_recorder._dump import Dump
from hangless.importers.flight_recorder._job import explain_dumps, possible_owners
from hangless.importers.flight_recorder._names import labelled_rank, ranks_by_name
from hangless.importers.flight_recorder._readers import LARGEST_DUMP, read_dumps
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._job import explain_logs
from hangless.record._layout import UnreadableError

NOTHING_KNOWN = (
    "neither a hangless report nor a ledger, a Flight Recorder dump, "
    "or a log with NCCL's or Gloo's failure lines"
)
_NAMED = 5
_NOT_RECORDING = "a dump without entries; set TORCH_FR_BUFFER_SIZE=2000 to turn the recorder on"
_NO_OWNER = "cannot tell whose dump this is; put its rank in its name, as in trace_7"


@dataclass(frozen=True)
class Imported:
    source: Literal["dumps", "logs"]
    files: list[str]
    account: Result
    other_jobs: int = 0

    @property
    def name(self) -> str:
        if len(self.files) == 1:
            return Path(self.files[0]).name
        return Path(os.path.commonpath([os.path.abspath(file) for file in self.files])).name


def import_job(found: Found) -> Imported:
    """Adds its warnings to `found.problems`."""
    if imported := _from_dumps(found) or _from_logs(found):
        return imported
    # Nothing was usable, so what lay in the folders deserves its reason too.
    unread = [source for source in found.sources if not source.asked_for][:_NAMED]
    reasons = {name: why for name, why in found.passed_over.items() if why}
    _load([source for source in unread if source.sort is Sort.OTHER_PICKLE], reasons)
    reasons = {source.name: NOTHING_KNOWN for source in unread} | reasons
    lines = [f"{name}: {why}" for name, why in sorted(reasons.items())]
    found.problems += [line for line in lines[:_NAMED] if line not in found.problems]
    found.problems += [
        f"{folder}: no hangless report or ledger, no usable Flight Recorder dump and no log of a failed "
        "collective in this folder or below it (a job that ends cleanly leaves none)"
        for folder in found.folders
    ]
    raise CommandError("\n".join(found.problems))


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _from_dumps(found: Found) -> Imported | None:
    shapes = {_shape(source.name) for source in found.sources if source.sort is Sort.DUMP}
    # Whatever is named like the dumps beside it was meant to be one.
    sources = [
        source
        for source in found.sources
        if source.sort is Sort.DUMP
        or (source.sort is Sort.OTHER_PICKLE and (source.asked_for or _shape(source.name) in shapes))
    ]
    taken = set(sources)
    found.sources = [source for source in found.sources if source not in taken]
    bad = {name: why for name, why in found.passed_over.items() if _shape(name) in shapes}
    dumps = _load(sources, bad)
    if dumps:
        bad |= {s.name: "not a Flight Recorder dump" for s in found.sources if _shape(s.name) in shapes}
    ranks = ranks_by_name([*dumps, *bad])
    by_rank: dict[int, list[str]] = defaultdict(list)
    for name, dump in dumps.items():
        try:
            owners = possible_owners(dump)
            if name not in ranks and len(owners) != 1:
                raise UnreadableError(_NO_OWNER)
            by_rank[ranks[name] if name in ranks else owners.pop()].append(name)
        except UnreadableError as error:
            bad[name] = str(error)
    if not any(dump.recording for dump in dumps.values()):
        bad = dict.fromkeys(dumps, _NOT_RECORDING) | bad
        by_rank.clear()
    found.problems += [f"{name}: {why}" for name, why in sorted(bad.items()) if why]
    if not by_rank:
        return None
    chosen, others = _one_for_each_rank(by_rank, dumps, found.problems)
    found.problems += [
        f"{s.name}: not used: it is no dump, and dumps come before logs"
        for s in found.sources
        if s.asked_for and s.name not in bad
    ]
    in_use = {_shape(name).removesuffix(".gz") for name in chosen.values()}
    damaged = [ranks[name] for name in bad if name in ranks and _shape(name).removesuffix(".gz") in in_use]
    try:
        account = explain_dumps({rank: dumps[name] for rank, name in chosen.items()}, damaged)
    except UnreadableError as error:
        raise CommandError(f"{Path(next(iter(chosen.values()))).parent}: {error}") from None
    return Imported("dumps", [chosen[rank] for rank in sorted(chosen)], account, others)


def _load(sources: list[Source], bad: dict[str, str]) -> dict[str, Dump]:
    def contents() -> Iterator[tuple[str, bytes]]:
        for source in sources:
            try:
                yield source.name, source.content(LARGEST_DUMP)
            except (OSError, UnreadableError) as error:
                bad[source.name] = reason(error)

    dumps: dict[str, Dump] = {}
    lists: dict[str, str] = {}
    with progress("Reading dumps", len(sources)) as show:
        for done, (name, result) in enumerate(read_dumps(contents(), len(sources)), 1):
            if isinstance(result, str):
                bad[name] = result
            else:
                dumps[name] = result
                # Each rank lists all members, which would take memory by the square of the job.
                result.member_lists = [lists.setdefault(ranks, ranks) for ranks in result.member_lists]
                for group in result.groups.values():
                    group.ranks = lists.setdefault(group.ranks, group.ranks)
            show(done)
    return dumps


def _one_for_each_rank(
    by_rank: dict[int, list[str]], dumps: dict[str, Dump], warnings: list[str]
) -> tuple[dict[int, str], int]:
    """The latest, and how many other sets of dumps there are. Sets are told apart by their names' shape."""

    def age(name: str) -> tuple[float, bool]:
        return max((call.issued_at for call in dumps[name].operations), default=0.0), bool(dumps[name].frames)

    def set_of(name: str) -> tuple[str, str]:
        return os.path.dirname(name), _shape(os.path.basename(name))

    chosen = {rank: max(names, key=age) for rank, names in by_rank.items()}
    older = {n for rank, names in by_rank.items() for n in names if age(n)[0] != age(chosen[rank])[0]}
    if not older:
        return chosen, 0
    # A rank that left no dump this time must not be given the one from last time.
    stale = set(map(set_of, older)) - {set_of(max(chosen.values(), key=age))}
    warnings.append(
        f"{min(older)}: one of {text.plural(len(older), 'dump')} left out for a later one of its rank"
    )
    return {rank: name for rank, name in chosen.items() if set_of(name) not in stale}, len(stale)


def _from_logs(found: Found) -> Imported | None:
    sources = [source for source in found.sources if source.sort is Sort.TEXT or source.asked_for]
    facts, used, idle, done = LogFacts(), [], [], 0
    with progress("Reading logs", sum(source.size for source in sources)) as show:
        for source in sources:
            pieces = _decoded(source, done, show, found.problems)
            if facts.read(pieces, labelled_rank(source.name)):
                used.append(source.name)
            elif source.asked_for:
                idle.append(source)
            done += source.size
    # Among a job's logs, a quiet one is no surprise.
    found.problems += [f"{s.name}: {NOTHING_KNOWN}" for s in idle if not used or s.sort is not Sort.TEXT]
    return Imported("logs", used, explain_logs(facts)) if used else None


def _decoded(source: Source, before: int, show: Callable[[int], None], warnings: list[str]) -> Iterator[str]:
    """What can be read of it; the rest is a warning."""
    try:
        pieces = source.pieces()
        first = next(pieces, b"")
        for piece in codecs.iterdecode(
            itertools.chain([first], pieces), json.detect_encoding(first), "replace"
        ):
            yield piece
            show(before + source.consumed)
    except (OSError, UnreadableError) as error:
        warnings.append(f"{source.name}: {reason(error)}")
