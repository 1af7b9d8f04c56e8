"""The caller's side of the fork server: one server per process, started on first need."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol, TypeVar

from hangless.testing.processes._preload import preloaded
from hangless.testing.processes._server import MAX_MESSAGE_SIZE

_SERVER_TIMEOUT = 300.0  # Importing torch from a cold network disk takes minutes.
_KILL_TIMEOUT = 30.0
_BOOT_SCRIPT = str(Path(__file__).with_name("_boot.py"))

_lock = threading.Lock()
_server: ForkServer | None = None


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


_Source = TypeVar("_Source", bound=_HasDescriptor)


def readable(sources: Iterable[_Source], deadline: float) -> list[_Source]:
    """Wait until some of `sources` can be read, or until `deadline` on the monotonic clock."""
    watched: list[Any] = list(sources)
    while True:
        remaining = max(deadline - time.monotonic(), 0)
        ready: list[Any] = wait(watched, min(remaining, 3600))  # `poll` overflows on a very long timeout.
        if ready or not remaining:
            return ready


def _receive(connection: socket.socket) -> dict[str, Any]:
    """The server's next message, or an empty one if it is gone."""
    with contextlib.suppress(ConnectionError):
        message: dict[str, Any] = json.loads(connection.recv(MAX_MESSAGE_SIZE) or "{}")
        return message
    return {}


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class Process:
    """A process that the server forked. It is readable once it has ended."""

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid = pid
        self._connection = connection
        self._exit_code: int | None = None

    def fileno(self) -> int:
        return self._connection.fileno()

    def poll(self, deadline: float = 0) -> int | None:
        """The exit code, or None if the process still runs at `deadline`."""
        if self._exit_code is None and self.fileno() >= 0 and readable([self], deadline):
            self._exit_code = _receive(self._connection).get("exit_code", -9)  # It dies with the server.
        return self._exit_code

    def send_signal(self, number: int, *, to_main_thread: bool = False) -> None:
        """Send a signal to the process, unless it has ended. Returns once the signal has been sent.

        The server sends it, since only a parent knows that a pid has not been given to another process.
        """
        if number not in signal.valid_signals():
            raise ValueError(f"{number} is not a signal")
        if self.fileno() < 0:
            return
        request = json.dumps({"signal": number, "to_main_thread": to_main_thread})
        receipt, theirs = socket.socketpair()
        with receipt:
            with theirs, contextlib.suppress(ConnectionError):  # It was killed, or the server is gone.
                socket.send_fds(self._connection, [request.encode()], [theirs.fileno()])
            # The server closes its end when it has sent the signal.
            if not readable([receipt], time.monotonic() + _SERVER_TIMEOUT):
                raise TimeoutError(f"the fork server did not answer within {_SERVER_TIMEOUT:g} s")

    def kill(self) -> None:
        if self.fileno() >= 0:
            self._connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kill the process and its process group, and wait until that is done."""
        self.kill()
        deadline = time.monotonic() + _KILL_TIMEOUT
        if self.poll(deadline) is not None and self.fileno() >= 0:
            readable([self], deadline)  # The server hangs up last.
        self._connection.close()


class ForkServer:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hangless-ranks-"))
        self._owner = os.getpid()
        self._log = self.folder / "server.log"
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [theirs.fileno(), self._owner, str(self.folder), preloaded()]
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", _BOOT_SCRIPT, json.dumps([import_path(), arguments])],
                # Thread pools that start on import would not survive the fork.
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the caller, which then ends its ranks.
            )
        atexit.register(self._stop)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self, folder: Path, rank: int) -> Process:
        request = {"preload": preloaded(), "path": import_path(), "folder": str(folder), "rank": rank}
        connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs, contextlib.suppress(ConnectionError):
                socket.send_fds(self._requests, [json.dumps(request).encode()], [theirs.fileno()])
            if not readable([connection], time.monotonic() + _SERVER_TIMEOUT):
                raise TimeoutError(f"the fork server did not answer within {_SERVER_TIMEOUT:g} s")
            reply = _receive(connection)
            if "pid" not in reply:
                reason = reply.get("error") or f"it ended. {self._log.read_text(errors='replace')}"
                raise RuntimeError(f"the fork server could not start a rank: {reason}")
        except BaseException:
            connection.close()
            raise
        return Process(reply["pid"], connection)

    def _stop(self) -> None:
        if self._owner != os.getpid():
            return
        self._requests.shutdown(socket.SHUT_RDWR)
        self._requests.close()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:  # It is busy importing. Its ranks die with it.
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def fork_server() -> ForkServer:
    global _server
    with _lock:
        if _server is None or not _server.is_usable():
            _server = ForkServer()
        return _server
