"""The arguments of `hangless status`."""

from __future__ import annotations

from typing import Annotated

import typer

from hangless.cli._conventions import EXIT_FAULT, JsonOption, exit_statuses


def status(
    job: Annotated[
        str | None,
        typer.Argument(
            metavar="JOB",
            help="A job's name or the start of it, or the pid of a rank or its launcher. "
            "Needed only if you have several jobs on this host.",
            show_default=False,
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Go on until the job ends. With --json, print an object a line.")
    ] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The pause between looks.")] = 2.0,
    stacks: Annotated[bool, typer.Option("--stacks", help="Add the ranks' stacks, merged.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what each rank of a running job is doing, who waits for whom, and which rank is the straggler.

    Finds your jobs on this host, whatever their HANGLESS_DIR, and shows their ranks on all hosts. Without
    JOB, several jobs are listed. The job is not disturbed.

    Exits with 0 for a healthy job or a list, 1 if the job has a verdict or ended badly, 2 if there is no
    such job.
    """
    if not 0.1 <= interval <= 3600:
        raise typer.BadParameter(f"{interval:g} is not from 0.1 to 3600 seconds", param_hint="--interval")
    with exit_statuses():
        from hangless.cli.status import _status

        healthy = _status.status(
            job, watch_interval=interval if watch else None, as_json=as_json, stacks=stacks
        )
        raise typer.Exit(0 if healthy else EXIT_FAULT)
