"""Copies snapshots between hosts, over ZeroMQ with CURVE. A keeper only ever reads from another."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator

import zmq
from msgspec import DecodeError, Struct, msgpack

from hangless.recovery.keeper._hosts import Sleep
from hangless.recovery.keeper._slots import CHUNK_SIZE, GoneError, Slots, SnapshotId
from hangless.system._curve import ZAP_ENDPOINT, Keys
from hangless.system._threads import start_thread

# After this without a connection, a copy has failed. Ranks that wait for their next plan wait for longer.
_CONNECT_TIMEOUT = 5.0
# After this without a chunk, a copy has failed.
_CHUNK_TIMEOUT = 10.0
# How often a caller that waits for a chunk checks whether it is still wanted.
_CHECK_INTERVAL_MS = 100
_MAX_REQUEST_BYTES = 1024
# Chunks that are asked for ahead, so that one host encrypts while the other decrypts.
_WINDOW = 4
_SIZE_BYTES = 8


class _Request(Struct, frozen=True, array_like=True):
    """Asks for one chunk. The answer is the part's size and the chunk. A size of 0 says that it is gone."""

    rank: int
    snapshot: SnapshotId
    offset: int


def endpoint_of(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


class MirrorServer:
    """Serves this host's slots to the job's other keepers, on a thread of its own."""

    def __init__(self, listener: socket.socket, secret: str, slots: Slots) -> None:
        """It takes over `listener`."""
        self._slots = slots
        self._keys = Keys(secret, "mirror")
        self._context = zmq.Context()
        self._context.linger = 0
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind(ZAP_ENDPOINT)
        self._server = self._context.socket(zmq.ROUTER)
        self._keys.secure_server(self._server)
        self._server.maxmsgsize = _MAX_REQUEST_BYTES
        self._server.ipv6 = listener.family == socket.AF_INET6
        endpoint = endpoint_of(listener)
        listener.setblocking(False)
        self._server.use_fd = listener.detach()
        self._server.bind(endpoint)
        start_thread("mirror", self._serve)

    def _serve(self) -> None:
        with self._zap, self._server, contextlib.suppress(zmq.ContextTerminated):
            poller = zmq.Poller()
            poller.register(self._zap, zmq.POLLIN)
            poller.register(self._server, zmq.POLLIN)
            while True:
                ready = dict(poller.poll())
                if self._zap in ready:
                    self._zap.send_multipart(self._keys.answer_to(self._zap.recv_multipart()))
                if self._server in ready:
                    route, *_, request = self._server.recv_multipart()
                    self._server.send_multipart([route, *self._answer(request)], copy=False)

    def _answer(self, data: bytes) -> list[bytes]:
        try:
            request = msgpack.decode(data, type=_Request)
            _, size = self._slots.find(request.rank, request.snapshot)
            chunk = self._slots.read(request.rank, request.snapshot, request.offset)
        except (DecodeError, GoneError, OSError, OverflowError):
            return [bytes(_SIZE_BYTES), b""]
        return [size.to_bytes(_SIZE_BYTES, "little"), chunk]

    def close(self) -> None:
        self._context.term()  # It wakes the thread, and waits until that has closed the sockets.


class MirrorClient:
    """A connection to another keeper's server. Only one thread may use it, and not after an error."""

    def __init__(self, endpoint: str, secret: str) -> None:
        self.endpoint = endpoint
        self._context = zmq.Context()
        self._context.linger = 0
        self._socket = self._context.socket(zmq.DEALER)
        Keys(secret, "mirror").secure_caller(self._socket)
        self._socket.ipv6 = "[" in endpoint
        self._socket.immediate = True  # So that it is writable only once the other end has accepted it.
        self._socket.connect(endpoint)

    @property
    def is_connected(self) -> bool:
        return bool(self._socket.poll(0, zmq.POLLOUT))

    def chunks(self, rank: int, snapshot: SnapshotId, sleep: Sleep) -> Iterator[memoryview]:
        """Yields the rank's part of a snapshot, in order. Raises OSError if that cannot be had."""
        size = 1  # Until the first answer tells it.
        asked = received = 0
        while received < size:
            while asked < min(size, received + _WINDOW * CHUNK_SIZE):
                self._send(_Request(rank, snapshot, asked), sleep)
                asked += CHUNK_SIZE
            self._await(zmq.POLLIN, "answer", _CHUNK_TIMEOUT, sleep)
            whole, chunk = self._socket.recv_multipart(copy=False)
            size = int.from_bytes(whole.bytes, "little")
            if not size:
                raise OSError(f"it does not hold the snapshot of rank {rank}")
            received += len(chunk)
            yield chunk.buffer

    def _send(self, request: _Request, sleep: Sleep) -> None:
        self._await(zmq.POLLOUT, "connection", _CONNECT_TIMEOUT, sleep)
        try:
            self._socket.send(msgpack.encode(request), zmq.NOBLOCK)
        except zmq.Again:
            raise ConnectionError("the connection was lost") from None

    def _await(self, event: int, what: str, timeout: float, sleep: Sleep) -> None:
        deadline = time.monotonic() + timeout
        while not self._socket.poll(_CHECK_INTERVAL_MS, event):
            sleep(0)
            if time.monotonic() > deadline:
                raise TimeoutError(f"no {what} within {timeout:g} s")

    def close(self) -> None:
        self._context.destroy()
