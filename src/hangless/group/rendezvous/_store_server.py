"""The process that serves a job's store, and what to say when it does not answer.

A request to a `TCPStore` has no timeout, so it blocks for good while that process is stopped. A rank makes
its first requests before it has a job, and so before any watchdog could help.
"""

from __future__ import annotations

import contextlib
import re
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, TypeVar

from hangless.compat._world import FileStore, Store, TCPStore, innermost_store
from hangless.diagnosis import _text as text
from hangless.monitor.local._observer import MAX_COUNTED_GAP
from hangless.rank._errors import CollectiveError
from hangless.record._verdict import Cause, Verdict
from hangless.system._background import BackgroundTask

_T = TypeVar("_T")

_CHECK_INTERVAL = 0.1
# A server that runs accepts a connection, and answers a new client, well within this.
_PROBE_TIMEOUT = 1.0
_LEDGER = re.compile(r".*/rank-(\d+)\.ledger")


class Address(NamedTuple):
    """Where a `TCPStore` listens."""

    host: str
    port: int


_served_by_rank_0: set[Address] = set()
"""The stores that torch has made on rank 0, as it does for `env://` and `tcp://` without a launcher."""


def address_of(store: Store) -> Address | None:
    """None unless this is a `TCPStore`, or a prefix of one."""
    inner = innermost_store(store)
    return Address(inner.host, inner.port) if isinstance(inner, TCPStore) else None


def is_served_by_rank_0(store: Store) -> bool:
    """If so, rank 0 waits inside torch until all ranks have connected, and only then reaches hangless."""
    return address_of(store) in _served_by_rank_0


def connect(make_store: Callable[[], _T], address: Address, timeout: timedelta, *, is_on_rank_0: bool) -> _T:
    """Makes torch's client of the store. It raises the verdict if the server is there but does not answer.

    While nothing listens, it is left to torch to try again and to give up.
    """
    if is_on_rank_0:
        _served_by_rank_0.add(address)
    return _await(make_store, address, timeout, lambda: _accepts(address) and not _answers(address))


def ask(store: Store, request: Callable[[], _T], timeout: timedelta) -> _T:
    """Makes requests to the store, and raises the verdict if they take longer than the timeout."""
    if not isinstance(innermost_store(store), TCPStore | FileStore):
        return request()  # A store of the program's own may work only on the thread that made it.
    return _await(request, address_of(store), timeout, lambda: True)


def _await(
    request: Callable[[], _T], address: Address | None, timeout: timedelta, is_silent: Callable[[], bool]
) -> _T:
    limit = timeout.total_seconds()
    waited = 0.0
    with contextlib.closing(BackgroundTask(lambda _: [request()])) as task:
        while task.result is None:
            if task.error:
                raise task.error
            if 0 < limit <= waited and is_silent() and task.result is None:  # To torch, zero means no limit.
                raise CollectiveError(_verdict(address, waited))
            began_at = time.monotonic()
            task.pause(_CHECK_INTERVAL)
            # A long gap means that this process was suspended, which counts toward no deadline.
            waited += min(time.monotonic() - began_at, MAX_COUNTED_GAP)
        return task.result[0]


def _accepts(address: Address) -> bool:
    """Whether the host takes connections to the store, as its kernel does even for a stopped process."""
    with contextlib.suppress(OSError), socket.create_connection(address, _PROBE_TIMEOUT):
        return True
    return False


def _answers(address: Address) -> bool:
    """Whether a new client gets any answer. The first may only be pausing between two tries to connect."""
    with contextlib.closing(BackgroundTask(lambda _: TCPStore(address.host, address.port))) as probe:
        probe.wait(_PROBE_TIMEOUT)
        return probe.result is not None or probe.error is not None


class _LocalServer(NamedTuple):
    """A process of this host that serves a store."""

    pid: int
    is_stopped: bool
    rank: int | None
    """Known if it has a single ledger open."""


def _local_server(address: Address) -> _LocalServer | None:
    import psutil  # Here, so that a healthy rank never loads it.

    with contextlib.suppress(psutil.Error, OSError):
        connections = psutil.net_connections("tcp")
        # Both ends of a connection are listed only if the server is on this host.
        clients = {each.laddr for each in connections if each.raddr and each.raddr.port == address.port}
        for each in connections:
            if each.pid and each.laddr and each.laddr.port == address.port and each.raddr in clients:
                process = psutil.Process(each.pid)
                ranks = {
                    int(found[1]) for file in process.open_files() if (found := _LEDGER.fullmatch(file.path))
                }
                is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
                return _LocalServer(each.pid, is_stopped, ranks.pop() if len(ranks) == 1 else None)
    return None


def _verdict(address: Address | None, waited: float) -> Verdict:
    notes = [f"This rank waited {text.seconds(waited)} for an answer, before it could join its group."]
    if address is None:
        notes.append("Check the file system or the service that holds the store.")
        return Verdict(Cause.UNREACHABLE, (), text.compose("the job's store does not answer", notes))
    server = _local_server(address)
    rank = 0 if address in _served_by_rank_0 else server.rank if server else None
    culprits = () if rank is None else (rank,)
    who = text.ranks(culprits) if culprits else "the store's server"
    store = f"the job's store at {text.clean(address.host, 64)} port {address.port}"
    cause = Cause.FROZEN
    if server and server.is_stopped:
        headline = f"{who} is stopped, so {store} does not answer"
        notes.append(f"Find out what stopped process {server.pid}, or continue it with kill -CONT.")
    elif _accepts(address):
        headline = f"{who} is stopped or stuck, so {store} does not answer"
        notes.append("Check the process that listens on that port.")
    else:
        cause = Cause.UNREACHABLE
        headline = f"{who} cannot be reached, so {store} does not answer"
        notes.append("Check that host and the network to it.")
    return Verdict(cause, culprits, text.compose(headline, notes))
