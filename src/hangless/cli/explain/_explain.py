"""`hangless explain`: the verdict on one job, from the best evidence that the paths lead to."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from hangless.cli import _terminal as terminal
from hangless.cli._terminal import CommandError, error_text
from hangless.cli.explain._imports import import_job
from hangless.cli.explain._ours import explain_own_job, join_ledgers
from hangless.cli.explain._result import Explanation
from hangless.cli.explain._search import SearchResult, find_job
from hangless.cli.explain._source import STANDARD_INPUT, is_input_piped
from hangless.cli.explain._text import describe_source, print_explanation
from hangless.diagnosis import _text as text
from hangless.importers.flight_recorder._export import export_dumps
from hangless.record._folders import default_root
from hangless.record._snapshot import JobSnapshot

# More calls than any ledger holds: an export takes all that there are.
_WHOLE_HISTORY = 2**32


def explain(
    paths: Sequence[Path], *, as_json: bool, html: Path | None = None, export: Path | None = None
) -> bool:
    """Print the explanation, and write the page or dumps if asked to. Return whether the job was healthy."""
    if not paths:
        paths = [STANDARD_INPUT if is_input_piped() else _default_folder()]
    found = find_job(paths, _WHOLE_HISTORY) if export else find_job(paths)
    if found.job:
        explanation, job = explain_own_job(found.job, found)
    else:
        explanation, job = _explain_imported_job(found)
    for warning in explanation.warnings:
        terminal.print_notice(f"warning: {warning}")
    try:
        if export:
            _export(export, found, job)
        if html:
            _write_page(html, explanation, job)
    except OSError as error:
        raise CommandError(f"{error.filename or html or export}: {error_text(error)}") from None
    if as_json:
        terminal.print_json(explanation)
    else:
        print_explanation(explanation, job)
    return explanation.cause is None


def _default_folder() -> Path:
    """The folder that jobs write to, for when no path was given."""
    chosen = os.getenv("HANGLESS_DIR")
    folder = Path(os.path.expanduser(chosen)) if chosen else default_root()
    if not os.path.lexists(folder):
        raise CommandError(f"{folder}: no job has left anything here (one that ends cleanly leaves nothing)")
    return folder


def _explain_imported_job(found: SearchResult) -> tuple[Explanation, JobSnapshot]:
    """Explain a job that did not use hangless, from its dumps or logs."""
    imported = import_job(found)
    result = imported.result
    explanation = Explanation(
        cause=result.verdict.cause if result.verdict else None,
        culprits=result.verdict.culprits if result.verdict else (),
        message=result.message,
        later_verdicts=(),
        job=imported.name,
        source=imported.source,
        files=imported.files,
        world_size=result.job.world_size,
        missing_ranks=result.missing_ranks,
        running=False,
        other_jobs=imported.other_jobs,
        warnings=found.problems,
        certainty=result.certainty,
        suspects=result.suspects,
        missing_evidence=result.missing_evidence,
        evidence=result.quotes,
        points_to=result.area,
        hosts=result.hosts,
        world_size_known=result.is_size_known,
    )
    return explanation, result.job


def _write_page(path: Path, explanation: Explanation, job: JobSnapshot) -> None:
    from hangless.cli.views._page import render_page  # Here, so that only --html pays for loading jinja2.

    if os.path.realpath(path) in map(os.path.realpath, explanation.files):
        raise CommandError(f"{path}: is one of the inputs; give --html another name")
    healthy = [] if explanation.cause else [explanation.message]
    notes = [
        *healthy,
        describe_source(explanation),
        *(f"Warning: {warning}" for warning in explanation.warnings),
    ]
    page = render_page(f"Job {explanation.job}", explanation.verdicts, job, notes)
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _export(folder: Path, found: SearchResult, job: JobSnapshot) -> None:
    """Write the job's calls to an empty folder as Flight Recorder dumps, one for each rank."""
    if not found.job:
        raise CommandError("--export-dumps needs hangless's own ledgers or report")
    if found.job.ledgers:
        from_ledgers = join_ledgers(found.job)
        if len(from_ledgers.ranks) >= len(job.ranks):
            job = from_ledgers  # Ledgers reach further back than a report does.
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):  # `torchfrtrace` would mix the old files with the new.
        raise CommandError(f"{folder}: not empty; give --export-dumps a new folder")
    count = 0
    for rank, data in export_dumps(job):
        (folder / f"trace_{rank}").write_bytes(data)
        count += 1
    terminal.print_notice(f"wrote {text.plural(count, 'Flight Recorder dump')} to {folder}")
