"""The monitor's socket for `hangless status`."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from hangless.monitor import _protocol as protocol
from hangless.monitor.net._status_query import HostStatus, StatusReply, StatusRequest, status_address
from hangless.monitor.status._local import LocalStatus
from hangless.system import _unix_socket as unix_socket


class OtherHosts(Protocol):
    """Runs a query on the job's other hosts. The methods are called in this order, and none blocks."""

    def begin(self, query_id: str, *, with_stacks: bool) -> None:
        """Starts a query."""

    def are_ready(self) -> bool:
        """Whether all hosts that are worth waiting for can be read. It is called until it says so."""

    def begin_reading(self) -> None:
        """Asks all hosts for their snapshots."""

    def take_parts(self) -> list[HostStatus] | None:
        """Ends the query and returns the hosts' parts, or returns None while one is worth waiting for."""


class StatusServer:
    """Serves clients, one query at a time.

    All clients that have asked by the time a query begins share it, so many cost no more than one.
    """

    def __init__(self, job: str, local_status: LocalStatus, selector: selectors.BaseSelector) -> None:
        self._local_status = local_status
        self._selector = selector
        self._queued: dict[socket.socket, StatusRequest] = {}
        # The query that is under way. Its id is empty if there is none.
        self._query_id = ""
        self._clients: list[socket.socket] = []
        self._with_stacks = False
        self._local_part: HostStatus | None = None
        with contextlib.suppress(OSError):  # Without the socket, clients read the ledgers themselves.
            listener = unix_socket.listen(status_address(job))
            self._on_readable(listener, partial(self._accept, listener))

    def _on_readable(self, source: socket.socket, action: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _accept(self, listener: socket.socket) -> None:
        if connection := unix_socket.accept(listener):
            self._on_readable(connection, partial(self._read, connection))

    def _read(self, connection: socket.socket) -> None:
        try:
            while received := unix_socket.receive(connection, StatusRequest):
                request, fds = received
                self._queued[connection] = request
                for fd in fds:
                    os.close(fd)
                unix_socket.send(connection, protocol.Ack())
        except EOFError:
            self._queued.pop(connection, None)
            self._selector.unregister(connection)
            connection.close()

    def poll(self, others: OtherHosts | None) -> None:
        """Takes the current query as far as it can go without waiting.

        Stacks are collected first. Then all hosts are read at once, so that their histories overlap.
        """
        if not self._query_id:
            if not self._queued:
                return
            self._begin_query(others)
        if self._local_part is None:
            is_ready_here = not self._with_stacks or self._local_status.collect_stacks(self._query_id)
            are_others_ready = others is None or others.are_ready()
            if not (is_ready_here and are_others_ready):
                return
            if others:
                others.begin_reading()
            packed = self._local_status.read(self._query_id, with_stacks=self._with_stacks)
            self._local_part = HostStatus(packed)
        parts = others.take_parts() if others else []
        if parts is not None:
            self._end_query(StatusReply(time.monotonic(), (self._local_part, *parts)))

    def _begin_query(self, others: OtherHosts | None) -> None:
        self._query_id = os.urandom(8).hex()
        wants_stacks = any(request.stacks for request in self._queued.values())
        self._with_stacks = wants_stacks or self._local_status.has_watched_ranks
        self._clients = list(self._queued)
        self._queued = {}
        if others:
            others.begin(self._query_id, with_stacks=self._with_stacks)

    def _end_query(self, reply: StatusReply) -> None:
        for connection in self._clients:
            unix_socket.send(connection, reply)
        self._query_id = ""
        self._clients = []
        self._local_part = None
