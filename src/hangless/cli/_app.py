"""The list of commands and their arguments, and the entry point of the `hangless` program.

Typer shows each command's docstring as its help. A command imports its implementation when it is called,
because most of them need torch, which takes seconds to load.
"""

from __future__ import annotations

import io
import signal
import sys
from typing import Annotated

import typer

from hangless.cli._conventions import EXIT_FAULT, JsonOption, exit_statuses
from hangless.cli._terminal import print_text
from hangless.cli.bench._sizes import parse_size
from hangless.cli.explain._command import explain
from hangless.cli.offenders._command import offenders
from hangless.cli.status._command import status

_MAX_RANKS = 64
_DEFAULT_RANKS = "2,4"
_DEFAULT_SIZES = "8,4KiB,16KiB,64KiB,256KiB,1MiB,16MiB,256MiB"
_DTYPES = ("float32", "bfloat16")
# The options of `bench` that take several values, separated by commas or spaces.
_LIST_OPTIONS = ("--ops", "--dtypes", "--ranks", "--sizes")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
bench_app = typer.Typer(rich_markup_mode=None, subcommand_metavar="[faults ...]")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print_text(f"hangless {version('hangless')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A torch.distributed backend whose collectives never hang.

    In a script, use it with dist.init_process_group("hangless").
    """


@app.command(short_help="Train a small model, then break the job and show the verdicts.")
def demo() -> None:
    """Train a small model on Gloo and on hangless, then break four jobs and show what happens.

    The first runs on stock Gloo and is only watched. The next two run on the hangless backend. The last
    loses a rank in training, recovers, and ends with the same weights as without the fault.

    Needs scikit-learn, for its digits. Exits with 1 if anything did not behave as it should.
    """
    with exit_statuses():
        from hangless.cli.demo._demo import run_demo

        raise typer.Exit(0 if run_demo() else EXIT_FAULT)


@app.command(
    short_help="Run a script on torchrun, with its groups served or watched by hangless.",
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
)
def run(context: typer.Context) -> None:
    with exit_statuses():
        from hangless.cli.run._command import run_job

        raise typer.Exit(run_job(context.obj))  # Torchrun's parser gets the words as they were typed.


app.command(short_help="Show what the ranks of a running job are doing.")(status)
app.command(short_help="Say what went wrong in a job, from what it left behind.")(explain)
app.command(short_help="List the hosts that were at fault in past jobs.")(offenders)


def _split_commas(values: list[str]) -> list[str]:
    """Flatten the values of a list option, each of which may hold several items."""
    return [item.strip() for text in values for item in text.split(",")]


def _parse_rank_counts(values: list[str]) -> list[int]:
    """Check the values of `--ranks`, and return them in order without repeats."""
    allowed = [str(count) for count in range(2, _MAX_RANKS + 1)]
    for item in _split_commas(values):
        if item not in allowed:
            raise typer.BadParameter(f"{item!r} is not a number from 2 to {_MAX_RANKS}", param_hint="--ranks")
    return list(dict.fromkeys(map(int, _split_commas(values))))


def _parse_sizes(values: list[str]) -> list[int]:
    """Check the values of `--sizes`, and return them as bytes, in order without repeats."""
    try:
        sizes = [parse_size(item) for item in _split_commas(values)]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--sizes") from None
    for size in sizes:
        if size == 0 or size % 4:
            problem = f"{size} bytes cannot be a float32 tensor; give a multiple of 4, above 0"
            raise typer.BadParameter(problem, param_hint="--sizes")
    return list(dict.fromkeys(sizes))


def _parse_dtypes(values: list[str]) -> list[str]:
    """Check the values of `--dtypes`, and return them in order without repeats. None given means all."""
    for item in _split_commas(values):
        if item not in _DTYPES:
            raise typer.BadParameter(f"{item!r} is not {' or '.join(_DTYPES)}", param_hint="--dtypes")
    return list(dict.fromkeys(_split_commas(values) or _DTYPES))


@bench_app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    ops: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OP...",
            help="Of all_reduce, all_gather, reduce_scatter, broadcast, all_to_all, send_recv, round_trip "
            "and barrier.  [default: all]",
        ),
    ] = None,
    dtypes: Annotated[
        list[str] | None, typer.Option(metavar="DTYPE...", help=f"[default: {','.join(_DTYPES)}]")
    ] = None,
    ranks: Annotated[
        list[str] | None, typer.Option(metavar="N...", help=f"Numbers of ranks.  [default: {_DEFAULT_RANKS}]")
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE...", help=f"Bytes per tensor.  [default: {_DEFAULT_SIZES}]"),
    ] = None,
    mpi: Annotated[
        bool | None, typer.Option(help="Time Open MPI too.  [default: if the mpi extra is installed]")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Measure briefly, for rough figures.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Time each operation on hangless, Gloo and Open MPI, and measure what supervision costs.

    All run in the same processes and take turns, and their results are checked. With the defaults this
    takes about ten minutes. Use a quiet machine.
    """
    if context.invoked_subcommand:
        if ops or dtypes or ranks or sizes or mpi is not None or quick or as_json:
            context.fail(f"options of 'bench {context.invoked_subcommand}' go after that word")
        return
    operations = list(dict.fromkeys(_split_commas(ops or [])))
    dtype_names = _parse_dtypes(dtypes or [])
    rank_counts = _parse_rank_counts(ranks or [_DEFAULT_RANKS])
    byte_sizes = _parse_sizes(sizes or [_DEFAULT_SIZES])
    with exit_statuses():
        from hangless.cli.bench._bench import run_bench

        all_right = run_bench(
            operations, dtype_names, rank_counts, byte_sizes, with_mpi=mpi, quick=quick, as_json=as_json
        )
        raise typer.Exit(0 if all_right else EXIT_FAULT)


@bench_app.command(short_help="Play each fault against hangless and Gloo.")
def faults(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FAULT",
            help="Faults to play, such as killed, wrong-collective, wait-cycle or asleep. By default all.",
            show_default=False,
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The group's timeout.")] = 3.0,
    as_json: JsonOption = False,
) -> None:
    """Play each fault on three ranks, against hangless and against Gloo.

    Prints the time from the fault until the last waiting rank has its exception, and whether that names
    the culprit. Exits with 1 if a verdict of hangless is missing or wrong; a late one is only marked.
    """
    if not 1 <= timeout <= 3600:
        raise typer.BadParameter(f"{timeout:g} is not from 1 to 3600 seconds", param_hint="--timeout")
    with exit_statuses():
        from hangless.cli.demo._bench_faults import run_faults

        raise typer.Exit(0 if run_faults(names or [], timeout, as_json=as_json) else EXIT_FAULT)


app.add_typer(bench_app, name="bench", short_help="Compare speed, or behaviour under faults, with Gloo.")


def _repeat_list_options(words: list[str]) -> list[str]:
    """Turn `--ranks 2 4` into `--ranks 2 --ranks 4`, as typer's options take a fixed number of values."""
    expanded: list[str] = []
    for word in words:
        is_value = word != "faults" and not word.startswith("-")
        continues_a_list = expanded[:1] == ["bench"] and len(expanded) > 2 and expanded[-2] in _LIST_OPTIONS
        if is_value and continues_a_list:
            expanded.append(expanded[-2])
        expanded.append(word)
    return expanded


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM becomes an exception, so that the `with` blocks end the ranks and remove their files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(_repeat_list_options(sys.argv[1:]), prog_name="hangless", obj=sys.argv[2:])
