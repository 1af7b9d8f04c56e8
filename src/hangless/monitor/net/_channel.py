"""The sockets between monitors: ZeroMQ, encrypted and authenticated with CURVE.

CURVE leaves it to the application to accept a caller's key, through the ZeroMQ Authentication Protocol
(ZAP). We answer those requests ourselves. `zmq.auth` would do it with asyncio and a thread, which was
measured to add 5 MB to a monitor of 27 MB, and 65 ms to its start (pyzmq 27, Python 3.11).
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import resource
import socket
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import zmq
from zmq.utils import z85

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._timing import Timing
from hangless.system._addresses import family_of

HERE = b""
"""The route of calls that a monitor makes to itself."""

_MOST_QUEUED = 256
_MOST_AT_ONCE = 8192
_SHORTEST_REDIAL, _LONGEST_REDIAL = 0.3, 30.0
_REBIND_EVERY = 0.05
_LAST_WORDS_MS = 500
_KEEPALIVE = 30


def key_pair(secret: str, role: str) -> tuple[bytes, bytes]:
    """Public, then private. All monitors of a job have the same two pairs."""
    private = z85.encode(hashlib.sha256(f"{secret}/monitor {role}".encode()).digest())
    return zmq.curve_public(private), private


def endpoint(host: Host) -> str:
    return (
        f"tcp://[{host.address}]:{host.port}" if ":" in host.address else f"tcp://{host.address}:{host.port}"
    )


@dataclass
class _Line:
    """An outgoing connection."""

    endpoint: str
    used_at: float
    answered_at: float
    dialled_at: float = 0.0
    route: bytes = b""


class Channel:
    """Never blocks, and drops what cannot be sent."""

    def __init__(self, secret: str, here: Host, world_size: int, pace: Timing) -> None:
        self._here, self._world_size, self._pace = here, world_size, pace
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(OSError, ValueError):  # A hub has a connection to each host.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._context = zmq.Context()
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        server, caller = key_pair(secret, "server"), key_pair(secret, "caller")
        self._caller_key = z85.decode(caller[0])
        self._incoming, self._outgoing = self._router(), self._router()
        self._incoming.zap_domain = b"hangless"
        self._incoming.curve_server, self._incoming.curve_secretkey = True, server[1]
        self._outgoing.curve_serverkey = server[0]
        self._outgoing.curve_publickey, self._outgoing.curve_secretkey = caller
        self._is_listening = False
        self._bind_at = 0.0
        self._lines: dict[str, _Line] = {}
        self._hosts: dict[bytes, str] = {}
        self._numbers = itertools.count()
        self._own_calls: deque[wire.Call] = deque()
        self._own_answers: deque[wire.Answer] = deque()

    def _router(self) -> zmq.Socket[bytes]:
        router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize, router.sndhwm, router.linger = wire.MAX_MESSAGE_BYTES, _MOST_QUEUED, 0
        router.reconnect_ivl, router.reconnect_ivl_max = 50, 1000
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, _KEEPALIVE
        return router

    @property
    def fds(self) -> list[int]:
        """They signal only a change, so look at `has_input` before sleeping on them."""
        return [each.fileno() for each in (self._gate, self._incoming, self._outgoing)]

    @property
    def has_input(self) -> bool:
        sockets = (self._gate, self._incoming, self._outgoing)
        return bool(self._own_calls or self._own_answers) or any(map(_is_readable, sockets))

    def listen(self, listener: socket.socket) -> None:
        with listener:
            if not self._is_listening:
                listener.setblocking(False)
                self._incoming.ipv6 = listener.family == socket.AF_INET6
                self._incoming.use_fd = listener.detach()
                self._incoming.bind(endpoint(self._here))
                self._is_listening = True

    def maintain(self) -> None:
        """Listens where the monitor before this one did, and hangs up the lines that are not used."""
        here, now = self._here, self._pace.now()
        if now < self._bind_at:
            return
        self._bind_at = now + _REBIND_EVERY
        if here.port and not self._is_listening:
            with contextlib.suppress(OSError):
                self.listen(socket.create_server((here.address, here.port), family=family_of(here.address)))
        for host in [host for host, line in self._lines.items() if now - line.used_at > self._pace.lapse]:
            self._disconnect(self._lines.pop(host))

    def call(self, host: Host, message: wire.Call) -> None:
        if host.id == self._here.id:
            self._own_calls.append(message)
        elif host.port:
            now = self._pace.now()
            line = self._lines.get(host.id) or self._lines.setdefault(
                host.id, _Line(endpoint(host), now, now)
            )
            line.used_at = now
            if not line.route or self._should_redial(line, now):
                self._dial(host, line, now)
            self._send(self._outgoing, line.route, message)

    def _should_redial(self, line: _Line, now: float) -> bool:
        """TCP retransmits ever more slowly, and would make a short outage last twice as long."""
        pause = max(
            1.5 * self._pace.beat, _SHORTEST_REDIAL, min((now - line.answered_at) / 8, _LONGEST_REDIAL)
        )
        return now - max(line.answered_at, line.dialled_at) > pause

    def _dial(self, host: Host, line: _Line, now: float) -> None:
        self._disconnect(line)
        line.route, line.dialled_at = b"%d" % next(self._numbers), now  # ZeroMQ aborts on one used twice.
        self._hosts[line.route] = host.id
        self._outgoing.ipv6 = ":" in host.address
        self._outgoing.setsockopt(zmq.CONNECT_ROUTING_ID, line.route)
        with contextlib.suppress(zmq.ZMQError):  # Not an address. The host is then never heard.
            self._outgoing.connect(line.endpoint)

    def _disconnect(self, line: _Line) -> None:
        if self._hosts.pop(line.route, None) is not None:
            with contextlib.suppress(zmq.ZMQError):
                self._outgoing.disconnect(line.endpoint)

    def answer(self, route: bytes, message: wire.Answer) -> None:
        if route == HERE:
            self._own_answers.append(message)
        else:
            self._send(self._incoming, route, message)

    @staticmethod
    def _send(router: zmq.Socket[bytes], route: bytes, message: wire.Call | wire.Answer) -> None:
        if len(data := wire.encode(message)) < wire.MAX_MESSAGE_BYTES - 64:  # Encryption adds a little.
            with contextlib.suppress(zmq.Again):
                router.send_multipart([route, data], zmq.DONTWAIT)

    def calls(self) -> Iterator[tuple[bytes, wire.Call]]:
        """Each with the route on which to answer it."""
        for _, request, _, _, _, mechanism, *keys in _frames(self._gate):
            is_ours = mechanism == b"CURVE" and keys == [self._caller_key]
            self._gate.send_multipart([b"1.0", request, b"200" if is_ours else b"400", b"", b"", b""])
        while self._own_calls:
            yield HERE, self._own_calls.popleft()
        for route, *parts in _frames(self._incoming):
            if len(parts) == 1 and (call := wire.decode_call(parts[0], self._world_size)):
                yield route, call

    def answers(self) -> Iterator[tuple[str, wire.Answer]]:
        """Each with the id of the host that was called."""
        while self._own_answers:
            yield self._here.id, self._own_answers.popleft()
        for route, *parts in _frames(self._outgoing):
            host = self._hosts.get(route)
            if (
                host is not None
                and len(parts) == 1
                and (answer := wire.decode_answer(parts[0], self._world_size))
            ):
                self._lines[host].answered_at = self._pace.now()
                yield host, answer

    def close(self) -> None:
        self._context.destroy(_LAST_WORDS_MS)


def _is_readable(source: zmq.Socket[bytes]) -> bool:
    return bool(int(source.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


def _frames(source: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    """Not all that there is, so that a flood cannot keep the monitor from its ranks."""
    for _ in range(_MOST_AT_ONCE):
        if not _is_readable(source):
            return
        yield source.recv_multipart(zmq.DONTWAIT)
