"""The arguments of `hangless offenders`."""

from __future__ import annotations

from typing import Annotated

import typer

from hangless.cli._conventions import JsonOption, exit_statuses


def offenders(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH",
            help="Event files, folders that hold some, or - for standard input. By default HANGLESS_DIR, "
            "and the folder that jobs use when that is not set.",
            show_default=False,
        ),
    ] = None,
    exclude: Annotated[
        bool, typer.Option("--exclude", help="Print only the list of hosts for sbatch --exclude.")
    ] = False,
    days: Annotated[
        float | None,
        typer.Option("--days", metavar="N", help="Count only the faults of the last N days.  [default: all]"),
    ] = None,
    min_faults: Annotated[
        int, typer.Option(metavar="N", min=1, help="Put a host on the list only after N faults.")
    ] = 1,
    count_unexplained: Annotated[
        bool,
        typer.Option("--count-unexplained", help="Let unexplained faults put a host on the list too."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List the hosts that were at fault in past jobs, worst first, and say which to exclude.

    A fault counts against a host if its evidence points to the hardware. A rank that was killed, stopped or
    lost for no known reason is shown apart, as unexplained. A bug in the code counts against no host.

    \b
      sbatch --exclude="$(hangless offenders --exclude)" job.sh

    Exits with 0 whether or not a host was at fault, and with 2 for unusable input.
    """
    if days is not None and not days > 0:
        raise typer.BadParameter(f"{days:g} is not a number above 0", param_hint="--days")
    if exclude and as_json:
        raise typer.BadParameter("give either --exclude or --json, not both", param_hint="--exclude")
    with exit_statuses():
        from hangless.cli.offenders import _offenders, _text

        result = _offenders.find_offenders(
            paths or [], days=days, min_faults=min_faults, count_unexplained=count_unexplained
        )
        _text.show(result, only_list=exclude, as_json=as_json)
