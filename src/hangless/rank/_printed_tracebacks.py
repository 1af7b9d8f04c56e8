"""Reads the tracebacks in an exception's text.

An exception cannot take its frames to another process. So a `DataLoader` worker, or a process pool, prints
them into the text of the exception that the rank then raises.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_HEADER = re.compile(r"(?:Original )?Traceback \(most recent call last\):\n")
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in (.*)$', re.MULTILINE)
_UNINDENTED_LINE = re.compile(r"^([\w.<>]+)(?:: ?|$)", re.MULTILINE)
# What Python prints between two exceptions of a chain, and the quotes in which a process pool puts it all.
_FILLER = re.compile(
    r'^(The above exception was the direct cause of .*:|During handling of the above exception, .*:|""")$',
    re.MULTILINE,
)
_TORCHS_PREFACE = re.compile(r"Caught \S+ in (.+)\.")


class Printed(NamedTuple):
    """One exception, as Python printed it."""

    type: str
    text: str
    frames: list[tuple[str, int, str]]
    """The file, line and function of each, outermost first."""


def split_off_tracebacks(text: str) -> tuple[str, list[Printed]]:
    """The text before the first traceback, and the exceptions printed after it, the latest first.

    A text that has no traceback, or one that cannot be read, comes back whole.
    """
    preface, *sections = _HEADER.split(text)
    printed = []
    for section in reversed(sections):
        name = _UNINDENTED_LINE.search(section)
        if name is None:
            return text, []
        frames = _FRAME.findall(section, 0, name.start())
        printed.append(
            Printed(
                name[1].rpartition(".")[2],
                _FILLER.sub("", section[name.end() :]).strip(),
                [(file, int(line), function) for file, line, function in frames],
            )
        )
    return (_FILLER.sub("", preface).strip(), printed) if printed else (text, [])


def process_named_in(preface: str) -> str:
    """Where torch says that it caught an exception, as in "DataLoader worker process 0". Else empty."""
    found = _TORCHS_PREFACE.match(preface)
    return found[1] if found else ""
