"""Reads the dumps, or else the logs, of a job that did not use hangless."""

from __future__ import annotations

import codecs
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hangless.cli._terminal import CommandError, error_text
from hangless.cli.explain._progress import progress
from hangless.cli.explain._search import SearchResult
from hangless.cli.explain._source import FileKind, Source
from hangless.diagnosis import _text as text
from hangless.importers._result import Result
from hangless.importers.flight_recorder._job import explain_dumps
from hangless.importers.flight_recorder._join import possible_owners
from hangless.importers.flight_recorder._names import labelled_rank, ranks_by_name
from hangless.importers.flight_recorder._readers import MAX_DUMP_BYTES, read_dumps
from hangless.importers.flight_recorder._summary import Dump
from hangless.importers.logs._explain import explain_logs
from hangless.importers.logs._facts import LogFacts, LogFile
from hangless.importers.logs._read import read_log
from hangless.record._layout import UnreadableError

_UNRECOGNISED = (
    "neither a hangless report nor a ledger, a Flight Recorder dump, "
    "or a log with a failure that hangless knows"
)
# When nothing is usable, the error gives the reason for this many of the files found in folders.
_MAX_NAMED_FILES = 5
_MAX_LAST_ERRORS = 8
_NOT_RECORDING = "a dump without entries; set TORCH_FR_BUFFER_SIZE=2000 to turn the recorder on"
_NO_OWNER = "cannot tell whose dump this is; put its rank in its name, as in trace_7"


@dataclass(frozen=True)
class Imported:
    """The diagnosis of a job's dumps or logs, and the files that it rests on."""

    source: Literal["dumps", "logs"]
    files: list[str]
    result: Result
    other_jobs: int = 0

    @property
    def name(self) -> str:
        """A name for the job: that of its one file, or else of the folder that holds all its files."""
        if len(self.files) == 1:
            return Path(self.files[0]).name
        return Path(os.path.commonpath([os.path.abspath(file) for file in self.files])).name


def import_job(found: SearchResult) -> Imported:
    """Diagnose the dumps, or else the logs. Raise CommandError if nothing is usable.

    Warnings are added to `found.problems`.
    """
    imported = _from_dumps(found) or _from_logs(found)
    if imported:
        return imported
    # Nothing was usable, so also say what was wrong with the first files found in the folders.
    unread = [source for source in found.sources if not source.explicit][:_MAX_NAMED_FILES]
    reasons = {name: why for name, why in found.unopened.items() if why}
    _read_dumps([source for source in unread if source.kind is FileKind.OTHER_PICKLE], reasons)
    reasons = {source.name: _UNRECOGNISED for source in unread} | reasons
    lines = [f"{name}: {why}" for name, why in sorted(reasons.items())]
    found.problems += [line for line in lines[:_MAX_NAMED_FILES] if line not in found.problems]
    found.problems += [
        f"{folder}: no hangless report or ledger, no usable Flight Recorder dump and no log of a failed "
        "job in this folder or below it (a job that ends cleanly leaves none)"
        for folder in found.folders
    ]
    raise CommandError("\n".join([*found.problems, *found.last_errors]))


def _name_pattern(name: str) -> str:
    """The name with each number replaced, so that the files of one job's ranks have the same pattern."""
    return re.sub(r"\d+", "0", name)


def _from_dumps(found: SearchResult) -> Imported | None:
    """Diagnose the dumps among the sources, and take them out of `found.sources`. None if none is usable."""
    patterns = {_name_pattern(source.name) for source in found.sources if source.kind is FileKind.DUMP}
    # A file that is named like the dumps beside it was meant to be one, so it is read or reported.
    sources = [
        source
        for source in found.sources
        if source.kind is FileKind.DUMP
        or (
            source.kind is FileKind.OTHER_PICKLE
            and (source.explicit or _name_pattern(source.name) in patterns)
        )
    ]
    taken = set(sources)
    found.sources = [source for source in found.sources if source not in taken]
    rejected = {name: why for name, why in found.unopened.items() if _name_pattern(name) in patterns}
    dumps = _read_dumps(sources, rejected)
    if dumps:
        rejected |= {
            source.name: "not a Flight Recorder dump"
            for source in found.sources
            if _name_pattern(source.name) in patterns
        }
    ranks = ranks_by_name([*dumps, *rejected])
    by_rank = _names_by_rank(dumps, ranks, rejected)
    if not any(dump.recording for dump in dumps.values()):
        rejected = dict.fromkeys(dumps, _NOT_RECORDING) | rejected
        by_rank.clear()
    found.problems += [f"{name}: {why}" for name, why in sorted(rejected.items()) if why]
    if not by_rank:
        return None
    chosen, others = _latest_dump_per_rank(by_rank, dumps, found.problems)
    found.problems += [
        f"{source.name}: not used: it is no dump, and dumps come before logs"
        for source in found.sources
        if source.explicit and source.name not in rejected
    ]
    in_use = {_name_pattern(name).removesuffix(".gz") for name in chosen.values()}
    damaged = [
        ranks[name]
        for name in rejected
        if name in ranks and _name_pattern(name).removesuffix(".gz") in in_use
    ]
    try:
        result = explain_dumps({rank: dumps[name] for rank, name in chosen.items()}, damaged, chosen)
    except UnreadableError as error:
        raise CommandError(f"{Path(next(iter(chosen.values()))).parent}: {error}") from None
    return Imported("dumps", [chosen[rank] for rank in sorted(chosen)], result, others)


def _names_by_rank(
    dumps: dict[str, Dump], ranks: Mapping[str, int], rejected: dict[str, str]
) -> dict[int, list[str]]:
    """Assign each dump to the rank in its name, or else to its one possible owner. Reject the rest."""
    by_rank: dict[int, list[str]] = defaultdict(list)
    for name, dump in dumps.items():
        try:
            owners = possible_owners(dump)
        except UnreadableError as error:
            rejected[name] = str(error)
            continue
        if name in ranks:
            by_rank[ranks[name]].append(name)
        elif len(owners) == 1:
            by_rank[owners.pop()].append(name)
        else:
            rejected[name] = _NO_OWNER
    return by_rank


def _read_dumps(sources: list[Source], rejected: dict[str, str]) -> dict[str, Dump]:
    """Parse the sources as dumps, by name. Those that fail are added to `rejected`, with the reason."""

    def contents() -> Iterator[tuple[str, bytes]]:
        for source in sources:
            try:
                yield source.name, source.content(MAX_DUMP_BYTES)
            except (OSError, UnreadableError) as error:
                rejected[source.name] = error_text(error)

    dumps: dict[str, Dump] = {}
    lists: dict[str, str] = {}
    with progress("Reading dumps", len(sources)) as show:
        for done, (name, result) in enumerate(read_dumps(contents(), len(sources)), 1):
            if isinstance(result, str):
                rejected[name] = result
            else:
                dumps[name] = result
                # Each dump lists all members. Sharing equal lists keeps the memory linear in the job's size.
                result.member_lists = [lists.setdefault(ranks, ranks) for ranks in result.member_lists]
                for group in result.groups.values():
                    group.ranks = lists.setdefault(group.ranks, group.ranks)
            show(done)
    return dumps


def _latest_dump_per_rank(
    by_rank: dict[int, list[str]], dumps: dict[str, Dump], warnings: list[str]
) -> tuple[dict[int, str], int]:
    """Return the name of each rank's latest dump, and how many older sets of dumps were left out.

    The dumps of one set lie in one folder, and their names have one pattern.
    """

    def recency(name: str) -> tuple[float, bool]:
        last_call_at = max((call.issued_at for call in dumps[name].operations), default=0.0)
        return last_call_at, bool(dumps[name].frames)  # Of two dumps of one moment, prefer one with stacks.

    def set_of(name: str) -> tuple[str, str]:
        return os.path.dirname(name), _name_pattern(os.path.basename(name))

    chosen = {rank: max(names, key=recency) for rank, names in by_rank.items()}
    older = {n for rank, names in by_rank.items() for n in names if recency(n)[0] != recency(chosen[rank])[0]}
    if not older:
        return chosen, 0
    # A rank that left no dump this time must not be given the one from last time.
    stale = set(map(set_of, older)) - {set_of(max(chosen.values(), key=recency))}
    warnings.append(
        f"{min(older)}: one of {text.plural(len(older), 'dump')} left out for a later one of its rank"
    )
    return {rank: name for rank, name in chosen.items() if set_of(name) not in stale}, len(stale)


def _from_logs(found: SearchResult) -> Imported | None:
    """Diagnose the text files as logs. None if none of them holds a line that we know."""
    sources = [source for source in found.sources if source.kind is FileKind.TEXT or source.explicit]
    facts = LogFacts()
    used = []
    uninformative = []
    done = 0
    with progress("Reading logs", sum(source.size for source in sources)) as show:
        for source in sources:
            read_errors: list[str] = []
            chunks = _decoded_chunks(source, done, show, read_errors)
            file = read_log(facts, source.name, chunks, labelled_rank(source.name))
            file.is_cut_off |= bool(read_errors)
            found.problems += read_errors
            if file.has_failure:
                used.append(source.name)
            elif source.explicit:
                uninformative.append(source)
            done += source.size
    # A text file without failure lines is worth a warning only if no other log had any.
    found.problems += [
        f"{source.name}: {_UNRECOGNISED}"
        for source in uninformative
        if not used or source.kind is not FileKind.TEXT
    ]
    if used:
        return Imported("logs", used, explain_logs(facts))
    found.last_errors = _last_errors([facts.files[s.name] for s in sources if s.kind is FileKind.TEXT])
    return None


def _last_errors(files: list[LogFile]) -> list[str]:
    """A paragraph with the last lines that look like errors, for logs in which we know none."""
    quotes = [quote for file in files for quote in file.last_errors][-_MAX_LAST_ERRORS:]
    lines = [f"  {quote.file}:{quote.line}: {quote.text}" for quote in quotes]
    return ["The last lines that look like errors:", *lines] if lines else []


def _decoded_chunks(
    source: Source, before: int, show: Callable[[int], None], warnings: list[str]
) -> Iterator[str]:
    """Yield a log's text and show the progress. A read error ends it, and becomes a warning.

    `before` is the number of bytes in the logs that were read before this one.
    """
    try:
        chunks = source.chunks()
        first = next(chunks, b"")
        encoding = json.detect_encoding(first)  # It tells UTF-8, UTF-16 and UTF-32 apart in any text.
        for chunk in codecs.iterdecode(itertools.chain([first], chunks), encoding, "replace"):
            yield chunk
            show(before + source.consumed)
    except (OSError, UnreadableError) as error:
        warnings.append(f"{source.name}: {error_text(error)}")
