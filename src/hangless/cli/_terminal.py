"""Prints the output of the commands.

Text may come from a job or a file, so it is never read as Rich markup, and its control characters are escaped
before they reach the terminal.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import msgspec
from rich.console import Console
from rich.text import Text

from hangless.diagnosis._text import clean

_MAX_LINE_LENGTH = 2000


class CommandError(Exception):
    """The command cannot do its work. The text says why."""


def error_text(error: Exception) -> str:
    """An error's text, without the number and the path that an OSError adds."""
    return str(getattr(error, "strerror", None) or error)


class _Console(Console):
    """A Rich console that ends the command quietly when its reader is gone, as with `| head`."""

    def on_broken_pipe(self) -> None:
        """Replace Rich's exit status of 1, which here would mean that a fault was found."""
        _exit_on_broken_pipe(self.file.fileno())


def _exit_on_broken_pipe(fd: int) -> NoReturn:
    """Exit as if SIGPIPE had ended the process."""
    # Python flushes the stream again as it exits, which would print a second error.
    os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    raise SystemExit(128 + signal.SIGPIPE)


def _console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, soft_wrap=True, color_system=None if os.getenv("NO_COLOR") else "auto")


def print_text(text: str = "", style: str = "", *, indent: int = 0, stderr: bool = False) -> None:
    """Print lines of untrusted text, escaped and cut to length, in a Rich style such as "bold"."""
    lines = (clean(" " * indent + line, _MAX_LINE_LENGTH).rstrip() for line in text.split("\n"))
    _console(stderr=stderr).print(Text("\n".join(lines), style))


def print_verdict(message: str, *, indent: int = 0, stderr: bool = False) -> None:
    """Print a verdict's message, with its first line highlighted."""
    headline, _, rest = message.partition("\n")
    print_text(headline, "bold red", indent=indent, stderr=stderr)
    if rest:
        print_text(rest, indent=indent, stderr=stderr)


def print_notice(text: str) -> None:
    """Print a warning, an error or a remark on standard error, after the program's name."""
    print_text(f"hangless: {text}", stderr=True)


def print_whole_line(line: str) -> None:
    """Print a line that needs no escaping, however long it is."""
    _console().out(line, highlight=False)


def print_bytes(data: bytes) -> None:
    """Print text whose format fixes its encoding, whatever the locale."""
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        _exit_on_broken_pipe(sys.stdout.fileno())


def print_json(value: object) -> None:
    _console().print(Text(json.dumps(msgspec.to_builtins(value), indent=2)))


def print_json_line(value: object) -> None:
    """Print one object on one line and flush it, for a reader that follows the output."""
    try:
        print(json.dumps(msgspec.to_builtins(value)), flush=True)
    except BrokenPipeError:
        _exit_on_broken_pipe(sys.stdout.fileno())


class Table:
    """A table that prints each row as it comes.

    Widths cannot depend on later rows, so each column is given as a title and a format such as `>9`.
    """

    def __init__(self, *columns: tuple[str, str], indent: int = 2) -> None:
        self._formats = [layout for _, layout in columns]
        self._indent = indent
        self.row([title for title, _ in columns], "bold")

    def row(self, cells: Sequence[str], style: str = "") -> None:
        padded = (format(cell, layout) for cell, layout in zip(cells, self._formats, strict=True))
        print_text("  ".join(padded), style, indent=self._indent)


@contextlib.contextmanager
def busy(text: str) -> Iterator[None]:
    """Show a line on the terminal while the block runs. A spinner would take CPU time from the ranks."""
    console = _console(stderr=True)
    shown = f"  {text} ..."[: console.width - 1] if sys.stderr.isatty() else ""
    print(shown, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Format a time with three digits, in microseconds, milliseconds or seconds."""
    for unit, scale in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:.0f} s"
