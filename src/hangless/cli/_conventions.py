"""What all commands have in common: `--json`, and exit statuses."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from typing import Annotated

import typer

from hangless.cli._terminal import CommandError, print_notice

# The command did its work, and found a fault or a wrong result.
EXIT_FAULT = 1
# The command could not do its work. Typer uses the same status for bad arguments.
_EXIT_UNUSABLE = 2

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    """Turn a `CommandError` or Ctrl-C in the block into an exit status, with no traceback."""
    try:
        yield
    except CommandError as error:
        for line in str(error).split("\n"):
            print_notice(line)
        raise typer.Exit(_EXIT_UNUSABLE) from None
    except KeyboardInterrupt:
        raise typer.Exit(128 + signal.SIGINT) from None
