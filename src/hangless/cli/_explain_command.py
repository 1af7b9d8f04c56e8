"""The arguments of `hangless explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hangless.cli._conventions import FAULT, Json, exit_statuses


def explain(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH",
            help="A report, ledgers, a job's folder, or the folder above job folders. "
            "By default HANGLESS_DIR, or else the folder that jobs use when it is not set.",
            show_default=False,
            readable=False,  # One unreadable file among good ones is only a warning.
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what went wrong in a job, and show each rank's state, last calls and stacks.

    Works from the job's report, or from its ledgers if it was killed before it could write one. Of
    several jobs, the newest is explained.

    Exits with 0 for a healthy job, 1 for a fault, 2 for unusable input.
    """
    with exit_statuses():
        from hangless.cli import _explain

        raise typer.Exit(0 if _explain.explain(paths or [], as_json=as_json) else FAULT)
