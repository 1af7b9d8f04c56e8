"""Finds the lines about failed collectives in a log of any length, in memory that does not grow with it."""

from __future__ import annotations

import calendar
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_BLOCK_SIZE = 2**20  # How many characters are gathered before they are searched.
# How many characters before a message may hold its prefixes, or lie between two frames of a stack.
_CONTEXT_SIZE = 600
# The end of a block, which is searched with the next one so that no message or stack is cut in two.
_MARGIN_SIZE = 2**14
# A terminal's escape code, raw or as JSON, a pager or syslog spells it.
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|#033)\[[0-9;?]{0,40}[A-Za-z]")
_RANK = re.compile(r"\[rank(\d{1,6})\]")  # The prefix by which torch gives the global rank.
# Matches "[PG ID 0 PG GUID 0(default_pg) Rank 3]", and the shorter forms of older releases.
_TAG = re.compile(
    r"\[(?:PG (?:ID )?(?P<id>\w{1,64})(?: PG GUID (?P<guid>[^\s(\]]{1,200}))? ?"
    r"(?:\((?P<description>[^\]\n]{0,200})\))? )?Rank (?P<group_rank>\d{1,6})\]"
)
# Matches the start of "[E314 09:26:53.58 ...]": month, day and time.
_TIME = re.compile(r"\[[EWIF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)")
_FRAME = re.compile(r"#(\d{1,3}) (\S{1,200}) from ([^\r\n]{1,300}?):(\d{1,9})")

_INTEGER = r"-?\d{1,18}"
# The pattern for each kind of message. Each begins with a literal, which is many times faster to search for
# than an alternation. A space stands for any white space, since terminals and tickets wrap lines.
_MESSAGES = {
    "timeout": rf"WorkNCCL\((?:SeqNum=(?P<seq>{_INTEGER}), )?OpType=(?P<op>\w{{1,64}}), "
    rf"(?:NumelIn=(?P<inputs>{_INTEGER}), NumelOut=(?P<outputs>{_INTEGER}), )?(?:TensorShape=[^T]{{0,200}})?"
    rf"Timeout\(ms\)=(?P<timeout>{_INTEGER})\) ran for (?P<waited>{_INTEGER})",
    "status": rf"enqueued (?:NCCL )?work: (?P<issued>{_INTEGER}), "
    rf"last completed (?:NCCL )?work: (?P<completed>{_INTEGER})",
    "stuck": r"watchdog got stuck for",
    "stack": r"Stack trace of the failed collective:",
    "gloo timeout": rf"Timed out waiting (?P<timeout>{_INTEGER})ms for (?:recv|send) operation",
    "gloo broken": r"Connection (?:closed|reset) by peer",
    "error": r"Error(?:: (?P<text>[^\r\n]{0,300})|(?=[\r\n]))",
    "exception": r"Exception(?:: (?P<text>[^\r\n]{0,300})|(?=[\r\n]))",
    "exit": r"exitcode ?: (?P<status>-?\d{1,3}) \(pid",
    "size": r"nranks (?P<size>\d{1,6})\b",
    "world": r"world_size\W{1,4}(?P<size>\d{1,6})\b",
    "WORLD": r"WORLD_SIZE\W{1,4}(?P<size>\d{1,6})\b",
}
# For each kind of message, its leading literal and its compiled pattern.
_PATTERNS = {
    name: (re.split(r"[ \\(]", pattern)[0], re.compile(pattern.replace(" ?", r"\s*").replace(" ", r"\s+")))
    for name, pattern in _MESSAGES.items()
}


class GroupTag(NamedTuple):
    """The group and rank that NCCL's watchdog puts in brackets before a message."""

    group: str | None
    """None in a bare `[Rank 3]`."""
    description: str
    group_rank: int
    """The rank within the group."""


@dataclass(frozen=True, slots=True)
class LogMessage:
    """One match of a pattern in `_MESSAGES`, with access to the text around it."""

    kind: str
    found: re.Match[str]

    @property
    def before(self) -> str:
        """What precedes the message, over several lines."""
        start = self.found.start()
        return self.found.string[max(0, start - _CONTEXT_SIZE) : start]

    @property
    def prefix(self) -> str:
        """What precedes the message in its own line.

        Where the lines of several ranks have run together, it begins at the last global rank.
        """
        before = self.before
        same_line = before[max(before.rfind("\n"), before.rfind("\r")) + 1 :]
        if self.kind in ("timeout", "status") and not _TAG.search(same_line):
            same_line = before  # The line was wrapped.
        return same_line[max(0, same_line.rfind("[rank")) :]

    def number(self, name: str) -> int | None:
        """The integer that the pattern's group `name` matched, or None."""
        digits = self.found[name]
        return None if digits is None else int(digits)

    def frames(self) -> list[tuple[str, int, str]]:
        """File, line and function of the stack that follows, innermost first."""
        frames: list[tuple[str, int, str]] = []
        at = self.found.end()
        while frame := _FRAME.search(self.found.string, at, at + _CONTEXT_SIZE):
            if int(frame[1]) != len(frames):  # It belongs to another stack.
                break
            frames.append((frame[3], int(frame[4]), frame[2]))
            at = frame.end()
        return frames


def global_rank(prefix: str) -> int | None:
    """The rank in the last `[rank3]`. An earlier one may be a launcher's, which gives a local rank."""
    found = _RANK.findall(prefix)
    return int(found[-1]) if found else None


def tag_of(prefix: str) -> GroupTag | None:
    """The last group tag in the prefix, or None."""
    for found in reversed(list(_TAG.finditer(prefix))):
        return GroupTag(found["guid"] or found["id"], found["description"] or "", int(found["group_rank"]))
    return None


def time_of(prefix: str) -> float | None:
    """The line's time in seconds, or None. The year is not logged, so a leap year is assumed."""
    for month, *rest in _TIME.findall(prefix)[-1:]:
        if 1 <= int(month) <= 12:
            return float(calendar.timegm((1972, int(month), *map(int, rest))))
    return None


def scan(pieces: Iterable[str], ranks: set[int]) -> Iterator[LogMessage]:
    """Yield the messages in a log that comes in pieces, in order.

    Every global rank that a prefix names is added to `ranks`, whether or not its line is a message.
    """
    pending = ""
    start = 0  # What lies before this in `pending` has been searched, and is kept only as context.
    for piece in pieces:
        pending += piece.replace("\xa0", " ")  # From a web page or a chat.
        if len(pending) > _BLOCK_SIZE:
            # A colour code that was cut in two is left in the margin, and removed with the next block.
            text = _COLOUR.sub("", pending) if _is_coloured(pending) else pending
            end = max(start, len(text) - _MARGIN_SIZE)
            yield from _messages(text, start, end, ranks)
            start = min(end, _CONTEXT_SIZE)
            pending = text[end - start :]
    text = _COLOUR.sub("", pending) + "\n"
    yield from _messages(text, start, len(text), ranks)


def _is_coloured(text: str) -> bool:
    """A cheap test of whether `_COLOUR` could match."""
    return "\x1b" in text or "\\" in text or "^" in text or "#033" in text


def _messages(text: str, start: int, end: int, ranks: set[int]) -> list[LogMessage]:
    """The messages that begin between `start` and `end`, in order."""
    ranks.update(map(int, set(_RANK.findall(text))))
    messages: list[LogMessage] = []
    for kind, (literal, pattern) in _PATTERNS.items():
        first = text.find(literal, start)
        if first >= 0:
            matches = pattern.finditer(text, first)
            messages.extend(LogMessage(kind, found) for found in matches if found.start() < end)
    return sorted(messages, key=lambda message: message.found.start())
