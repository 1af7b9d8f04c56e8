"""The sockets between monitors: ZeroMQ, encrypted and authenticated with CURVE."""

from __future__ import annotations

import contextlib
import itertools
import resource
import socket
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import zmq

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._timing import Timing
from hangless.system._addresses import family_of
from hangless.system._curve import ZAP_ENDPOINT, Keys

# The route of the calls that a monitor makes to itself. They go through a queue, and not a socket.
_OWN_ROUTE = b""

# Further messages to a peer that does not read are dropped.
_MAX_QUEUED_MESSAGES = 256
# One step reads no more from a socket, so that a flood cannot keep the monitor from its ranks.
_MAX_MESSAGES_PER_STEP = 8192
# Room for what encryption adds to a message.
_ENCRYPTION_BYTES = 64
# A connection that brings no answers is replaced after a delay that grows with the silence.
_MIN_RECONNECT_DELAY = 0.3
_MAX_RECONNECT_DELAY = 30.0
# ZeroMQ's own retries when a connection is refused, as while the other monitor is being restarted.
_MIN_RETRY_INTERVAL_MS = 50
_MAX_RETRY_INTERVAL_MS = 1000
# How often `maintain` does its work. It is short so that a restarted monitor soon listens again.
_MAINTENANCE_INTERVAL = 0.05
# At exit, messages that are still queued, such as `JobEnded`, are dropped after this long.
_FLUSH_TIMEOUT_MS = 500
# After this many idle seconds TCP probes a connection, so that one from a lost host is closed.
_KEEPALIVE_DELAY = 30


def _endpoint(host: Host) -> str:
    address = f"[{host.address}]" if ":" in host.address else host.address
    return f"tcp://{address}:{host.port}"


@dataclass
class _Connection:
    """This monitor's connection to a host that it calls."""

    endpoint: str
    used_at: float
    answered_at: float
    connected_at: float = 0.0
    route: bytes = b""
    """Empty before the first attempt to connect."""


class Channel:
    """Sends and receives a monitor's calls and answers. It never blocks, and drops what it cannot send.

    One socket receives calls and sends their answers. Another sends calls and receives their answers.
    A route is ZeroMQ's name for one of the connections of such a socket.
    """

    def __init__(self, secret: str, here: Host, world_size: int, timing: Timing) -> None:
        self._here = here
        self._world_size = world_size
        self._timing = timing
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(OSError, ValueError):  # A coordinator has a connection to each host.
            resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))

        self._keys = Keys(secret, "monitor")
        self._context = zmq.Context()
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind(ZAP_ENDPOINT)
        self._incoming = self._new_router()
        self._keys.secure_server(self._incoming)
        self._outgoing = self._new_router()
        self._keys.secure_caller(self._outgoing)
        self._incoming_closed = self._incoming.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._outgoing_closed = self._outgoing.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._sockets = (
            self._zap,
            self._incoming,
            self._outgoing,
            self._incoming_closed,
            self._outgoing_closed,
        )

        self.listener: socket.socket | None = None
        """The socket on which calls arrive. ZeroMQ has a duplicate of it."""
        self._maintenance_due_at = 0.0
        self._connections: dict[str, _Connection] = {}
        self._host_of_route: dict[bytes, str] = {}
        self._host_of_endpoint: dict[str, str] = {}
        self._route_numbers = itertools.count()
        self._own_calls: deque[wire.Call] = deque()
        self._own_answers: deque[wire.Answer] = deque()

    def _new_router(self) -> zmq.Socket[bytes]:
        router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = wire.MAX_MESSAGE_BYTES
        router.sndhwm = _MAX_QUEUED_MESSAGES
        router.linger = 0
        router.reconnect_ivl = _MIN_RETRY_INTERVAL_MS
        router.reconnect_ivl_max = _MAX_RETRY_INTERVAL_MS
        router.tcp_keepalive = 1
        router.tcp_keepalive_idle = _KEEPALIVE_DELAY
        return router

    @property
    def fds(self) -> list[int]:
        """The descriptors to sleep on. They signal only a change, so check `has_input` first."""
        return [each.fileno() for each in self._sockets]

    @property
    def has_own_calls(self) -> bool:
        """Whether this monitor has yet to read a call that it has made to itself."""
        return bool(self._own_calls)

    @property
    def has_input(self) -> bool:
        return bool(self._own_calls or self._own_answers) or any(map(_is_readable, self._sockets))

    def listen(self, listener: socket.socket) -> None:
        """Accepts calls on a socket that is already bound, or closes it if the channel has one."""
        if self.listener:
            listener.close()
            return
        listener.setblocking(False)
        self._incoming.ipv6 = listener.family == socket.AF_INET6
        self._incoming.use_fd = listener.dup().detach()
        self._incoming.bind(_endpoint(self._here))
        self.listener = listener

    def maintain(self) -> None:
        """Closes unused connections. A restarted monitor that no rank gave a socket also binds its port."""
        now = self._timing.now()
        if now < self._maintenance_due_at:
            return
        self._maintenance_due_at = now + _MAINTENANCE_INTERVAL
        here = self._here
        if here.port and not self.listener:
            with contextlib.suppress(OSError):
                self.listen(socket.create_server((here.address, here.port), family=family_of(here.address)))
        timeout = self._timing.expiry_timeout
        unused = [host for host, each in self._connections.items() if now - each.used_at > timeout]
        for host in unused:
            self._disconnect(self._connections.pop(host))

    def call(self, host: Host, message: wire.Call) -> None:
        """Sends a call, and connects first if need be. A host without a port cannot be called."""
        if host.id == self._here.id:
            self._own_calls.append(message)
        elif host.port:
            now = self._timing.now()
            if host.id not in self._connections:
                self._connections[host.id] = _Connection(_endpoint(host), used_at=now, answered_at=now)
            connection = self._connections[host.id]
            connection.used_at = now
            if not connection.route or self._should_reconnect(connection, now):
                self._connect(host, connection, now)
            _send(self._outgoing, connection.route, message)

    def _should_reconnect(self, connection: _Connection, now: float) -> bool:
        """Whether to replace a connection that brings no answers.

        TCP retransmits ever more slowly, and would make a short outage last twice as long. With a new
        connection, it lasts about an eighth longer.
        """
        silence = now - connection.answered_at
        delay = max(self._timing.late_after, _MIN_RECONNECT_DELAY, min(silence / 8, _MAX_RECONNECT_DELAY))
        return now - max(connection.answered_at, connection.connected_at) > delay

    def _connect(self, host: Host, connection: _Connection, now: float) -> None:
        self._disconnect(connection)
        connection.route = b"%d" % next(self._route_numbers)  # ZeroMQ aborts on a route that is used twice.
        connection.connected_at = now
        self._host_of_route[connection.route] = host.id
        self._host_of_endpoint[connection.endpoint] = host.id
        self._outgoing.ipv6 = ":" in host.address
        self._outgoing.setsockopt(zmq.CONNECT_ROUTING_ID, connection.route)
        with contextlib.suppress(zmq.ZMQError):  # The address is not valid. The host then never answers.
            self._outgoing.connect(connection.endpoint)

    def _disconnect(self, connection: _Connection) -> None:
        if self._host_of_route.pop(connection.route, None) is not None:
            with contextlib.suppress(zmq.ZMQError):
                self._outgoing.disconnect(connection.endpoint)

    def answer(self, route: bytes, message: wire.Answer) -> None:
        if route == _OWN_ROUTE:
            self._own_answers.append(message)
        else:
            _send(self._incoming, route, message)

    def calls(self) -> Iterator[tuple[bytes, wire.Call]]:
        """Yields the valid calls that have arrived, each with the route on which to answer it."""
        self._authenticate_callers()
        while self._own_calls:
            yield _OWN_ROUTE, self._own_calls.popleft()
        for route, *parts in _receive_all(self._incoming):
            if len(parts) == 1 and (call := wire.decode_call(parts[0], self._world_size)):
                yield route, call

    def _authenticate_callers(self) -> None:
        """Accepts the new connections that present this job's caller key, and refuses all others."""
        for request in _receive_all(self._zap):
            self._zap.send_multipart(self._keys.answer_to(request))

    def answers(self) -> Iterator[tuple[str, wire.Answer]]:
        """Yields the valid answers that have arrived, each with the id of the host that was called."""
        while self._own_answers:
            yield self._here.id, self._own_answers.popleft()
        for route, *parts in _receive_all(self._outgoing):
            host = self._host_of_route.get(route)
            if host is None or len(parts) != 1:
                continue
            if answer := wire.decode_answer(parts[0], self._world_size):
                self._connections[host].answered_at = self._timing.now()
                yield host, answer

    def hosts_that_hung_up(self) -> list[str]:
        """The called hosts that have just closed a connection on which they were answering."""
        endpoints = (endpoint.decode() for _event, endpoint in _receive_all(self._outgoing_closed))
        hosts = [self._host_of_endpoint.get(endpoint, "") for endpoint in endpoints]
        # After a long silence, it may be this host's kernel that has given up on the connection.
        recently = self._timing.now() - self._timing.expiry_timeout
        connections = self._connections
        return [host for host in hosts if host in connections and connections[host].answered_at > recently]

    def has_caller_hung_up(self) -> bool:
        """Whether some caller has just closed its connection. ZeroMQ does not say which."""
        return bool(list(_receive_all(self._incoming_closed)))

    def close(self) -> None:
        self._incoming.disable_monitor()
        self._outgoing.disable_monitor()
        self._context.destroy(_FLUSH_TIMEOUT_MS)


def _send(router: zmq.Socket[bytes], route: bytes, message: wire.Call | wire.Answer) -> None:
    data = wire.encode(message)
    if len(data) < wire.MAX_MESSAGE_BYTES - _ENCRYPTION_BYTES:
        with contextlib.suppress(zmq.Again):
            router.send_multipart([route, data], zmq.DONTWAIT)


def _is_readable(source: zmq.Socket[bytes]) -> bool:
    return bool(int(source.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


def _receive_all(source: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    """Yields the parts of each message that is waiting, up to the limit for one step."""
    for _ in range(_MAX_MESSAGES_PER_STEP):
        if not _is_readable(source):
            return
        yield source.recv_multipart(zmq.DONTWAIT)
