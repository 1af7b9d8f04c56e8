"""Recognises the exceptions that torch raises on a rank which only waited: a timeout, or a lost peer."""

from __future__ import annotations

import re
import traceback
from types import TracebackType
from typing import NamedTuple

from hangless.rank import _launcher
from hangless.rank._errors import causes_of
from hangless.record._frames import sanitize

_TIMEOUT = re.compile(
    r"Timed out waiting (\d+)ms for \w+ operation"  # Gloo
    r"|Ranks? [\d, ]+ failed to pass monitoredBarrier in (\d+) ms.*Timed out"
    r"|Watchdog caught collective operation timeout|NCCL operation timed out",
    re.DOTALL,
)
_AFTER_TIMEOUT = "Application timeout caused pair closure"
_LOST_PEER = re.compile(
    r"gloo/transport/\S+\] (?:Connection (?:closed|reset)|Read error|Socket (?:unexpectedly )?closed|writev)"
    rf"|{_AFTER_TIMEOUT}"
    r"|remote process exited or there was a network error|NCCL communicator was aborted"
)
_SEEN = "_hangless_seen"
_WRAPPING_MODULES = ("hangless.watch._wrappers", "hangless.c10d._watching")


class PeerError(NamedTuple):
    """An error of torch's for which another rank, or the network, is to blame."""

    text: str
    is_timeout: bool
    timeout: float = 0.0
    """The seconds that had run out, if the text says."""

    @property
    def follows_timeout(self) -> bool:
        """Whether Gloo had closed the connections, because another call of this rank had timed out."""
        return _AFTER_TIMEOUT in self.text


def is_seen(error: BaseException) -> bool:
    """Whether this exception, or one that has led to it, has been dealt with."""
    return any(_SEEN in vars(link) for link in causes_of(error))


def mark_seen(error: BaseException) -> bool:
    """Marks an exception as dealt with. Returns False if it was so already."""
    was_seen = _SEEN in vars(error)
    vars(error)[_SEEN] = True
    return not was_seen


def first_traceback(error: BaseException) -> TracebackType | None:
    """The traceback of the peer's error that is this exception, or that has led to it."""
    *_, first = (link for link in causes_of(error) if link is error or _SEEN in vars(link))
    return first.__traceback__


def is_from_wrapper(error: BaseException) -> bool:
    """Whether torch has raised this inside one of our wrappers, which knows the call and reports it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_globals.get("__name__") in _WRAPPING_MODULES for frame in frames)


def new_peer_error(error: BaseException) -> PeerError | None:
    """The peer's error that is this exception or has led to it. Each is returned only once."""
    for link in causes_of(error):
        # Not `str`, which may run the program's code.
        text = link.args[0] if isinstance(link, RuntimeError) and link.args else None
        if not isinstance(text, str) or _SEEN in vars(link):
            continue
        timeout = _TIMEOUT.search(text)
        if (timeout or _LOST_PEER.search(text)) and mark_seen(link):
            _launcher.note_error()  # So that `hangless run` leaves this rank time to handle it.
            milliseconds = int(timeout[1] or timeout[2] or 0) if timeout else 0
            return PeerError(sanitize(text.partition("\n")[0], 300), bool(timeout), milliseconds / 1e3)
    return None
