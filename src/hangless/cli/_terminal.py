"""All output of the commands. Text is never read as markup, and never reaches the terminal raw."""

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


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which here means a fault."""
        _exit_on_broken_pipe(self.file.fileno())


def _exit_on_broken_pipe(fd: int) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    raise SystemExit(128 + signal.SIGPIPE)


def _console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, soft_wrap=True, color_system=None if os.getenv("NO_COLOR") else "auto")


def print_text(text: str = "", style: str = "", *, indent: int = 0, stderr: bool = False) -> None:
    lines = (clean(" " * indent + line, _MAX_LINE_LENGTH).rstrip() for line in text.split("\n"))
    _console(stderr=stderr).print(Text("\n".join(lines), style))


def print_verdict(message: str, *, indent: int = 0, stderr: bool = False) -> None:
    headline, _, rest = message.partition("\n")
    print_text(headline, "bold red", indent=indent, stderr=stderr)
    if rest:
        print_text(rest, indent=indent, stderr=stderr)


def print_notice(text: str) -> None:
    print_text(f"hangless: {text}", stderr=True)


def print_json(value: object) -> None:
    _console().print(Text(json.dumps(msgspec.to_builtins(value), indent=2)))


def print_json_line(value: object) -> None:
    try:
        print(json.dumps(msgspec.to_builtins(value)), flush=True)
    except BrokenPipeError:
        _exit_on_broken_pipe(sys.stdout.fileno())


class Table:
    """Prints rows as they come, so each column's alignment and width are given first, as in `>9`."""

    def __init__(self, *columns: tuple[str, str], indent: int = 2) -> None:
        self._formats = [layout for _, layout in columns]
        self._indent = indent
        self.row([title for title, _ in columns], "bold")

    def row(self, cells: Sequence[str], style: str = "") -> None:
        padded = (format(cell, layout) for cell, layout in zip(cells, self._formats, strict=True))
        print_text("  ".join(padded), style, indent=self._indent)


@contextlib.contextmanager
def busy(text: str) -> Iterator[None]:
    """A line that is shown meanwhile. It stands still, as a spinner would take time from the ranks."""
    console = _console(stderr=True)
    shown = f"  {text} ..."[: console.width - 1] if sys.stderr.isatty() else ""
    print(shown, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Three digits, in the unit that suits."""
    for unit, scale in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:.0f} s"
