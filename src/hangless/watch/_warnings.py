"""The one warning that each fault of watch mode costs."""

from __future__ import annotations

import contextlib
import errno
import logging
import socket
from collections.abc import Iterator
from pathlib import Path

from hangless.compat._recorder import UnwatchableError
from hangless.rank._context import RankContext
from hangless.record._folders import claim_message
from hangless.system import _unix_socket as unix_socket

_warned_of: set[str] = set()
_claims: list[socket.socket] = []
"""Sockets that stay bound, which tells the job's other ranks on this host that a warning has been given."""


def warn_once(why: str, context: RankContext | None = None) -> None:
    """Logs that watch mode is impaired: once in this process, and with a `context` once on this host."""
    if why in _warned_of:
        return
    _warned_of.add(why)
    if context:
        try:
            _claims.append(unix_socket.listen(context.address(f"warning {why}")))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
        # The socket goes with the process, which may end before another rank meets the same fault.
        if context.info.ledger_folder and not claim_message(Path(context.info.ledger_folder), why):
            return
    text = f"watch mode cannot see all calls: {why}. The job goes on, but a verdict may name no rank."
    logging.getLogger("hangless").warning(f"hangless: {text}")
    if context:
        context.events.record_warning(text)


@contextlib.contextmanager
def harmlessly(context: RankContext | None = None) -> Iterator[None]:
    """Turns an exception in the block into a warning."""
    try:
        yield
    except Exception as error:
        is_worded = isinstance(error, UnwatchableError) or str(error).startswith("hangless: ")
        why = str(error) if is_worded else f"it met {error!r}"
        warn_once(why.removeprefix("hangless: ").rstrip("."), context)
