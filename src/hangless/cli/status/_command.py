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
    pid: Annotated[
        int | None,
        typer.Option(
            "--pid",
            metavar="PID",
            help="Read a job that was started without hangless, by the pid of its launcher or of a rank. "
            "Needs py-spy.",
            show_default=False,
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Go on until the job ends. With --json, print an object a line.")
    ] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The pause between looks.")] = 2.0,
    stacks: Annotated[bool, typer.Option("--stacks", help="Add the ranks' stacks, merged.")] = False,
    as_json: JsonOption = False,
    prometheus: Annotated[
        bool,
        typer.Option(
            "--prometheus",
            help="Print metrics in Prometheus's text format: of all your jobs on this host or of JOB, and of "
            "recent verdicts and restarts. Needs prometheus_client.",
        ),
    ] = False,
) -> None:
    """Show what each rank of a running job is doing, who waits for whom, and which rank is the straggler.

    Finds your jobs on this host, whatever their HANGLESS_DIR, and shows their ranks on all hosts. Without
    JOB, several jobs are listed. The job is not disturbed.

    Exits with 0 for a healthy job or a list, 1 if the job has a verdict or ended badly, 2 if there is no
    such job. With --pid, exits with 1 if ranks stand apart, and with 2 if they cannot be found or read. With
    --prometheus, exits with 0 whatever has become of the jobs.
    """
    if not 0.1 <= interval <= 3600:
        raise typer.BadParameter(f"{interval:g} is not from 0.1 to 3600 seconds", param_hint="--interval")
    if pid is not None and job is not None:
        raise typer.BadParameter("give either JOB or --pid, not both", param_hint="--pid")
    if pid is not None and watch:
        raise typer.BadParameter("it takes one look, and cannot be used with --watch", param_hint="--pid")
    others = {"--pid": pid is not None, "--watch": watch, "--stacks": stacks, "--json": as_json}
    if prometheus and (given := [flag for flag, is_given in others.items() if is_given]):
        raise typer.BadParameter(f"it cannot be used with {' or '.join(given)}", param_hint="--prometheus")
    with exit_statuses():
        if prometheus:
            from hangless.cli.status.metrics._metrics import print_metrics

            print_metrics(job)
            return
        if pid is not None:
            from hangless.cli.status.outside._look import look

            ranks_stand_apart = look(pid, as_json=as_json, all_threads=stacks)
            raise typer.Exit(EXIT_FAULT if ranks_stand_apart else 0)

        from hangless.cli.status import _status

        healthy = _status.status(
            job, watch_interval=interval if watch else None, as_json=as_json, stacks=stacks
        )
        raise typer.Exit(0 if healthy else EXIT_FAULT)
