"""The caller's side of the fork server. Each process starts one server, when it first needs it."""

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
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol, TypeVar

from hangless.system._locks import process_lock
from hangless.testing.processes._preload import preloaded
from hangless.testing.processes._server import MAX_MESSAGE_SIZE

# Seconds until a request to the server raises TimeoutError. The server answers only between imports, and
# importing torch from a cold network disk takes minutes.
_SERVER_TIMEOUT = 300.0
# Seconds until `close` stops waiting for a killed rank, which may be stuck in the kernel.
_KILL_TIMEOUT = 30.0
_BOOT_SCRIPT = str(Path(__file__).with_name("_boot.py"))

_lock = process_lock()  # Guards `_server`, so that two threads do not each start one.
_server: ForkServer | None = None


class _HasDescriptor(Protocol):
    """Anything that can be waited for with `poll`."""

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
    """`sys.path` with absolute entries, for a process that may run in another folder."""
    return [os.path.abspath(entry) for entry in sys.path]


class Process:
    """The caller's handle on a rank that the server forked. It is readable once the rank has ended."""

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid = pid
        self._connection = connection
        self._exit_code: int | None = None

    def fileno(self) -> int:
        return self._connection.fileno()

    def poll(self, deadline: float = 0) -> int | None:
        """Return the exit code, or None if the process still runs at `deadline` on the monotonic clock.

        By default this does not wait.
        """
        if self._exit_code is None and self.fileno() >= 0 and readable([self], deadline):
            # If the server is gone, the kernel has sent its ranks SIGKILL.
            self._exit_code = _receive(self._connection).get("exit_code", -9)
        return self._exit_code

    def send_signal(
        self, number: int, *, to_main_thread: bool = False, timeout: float = _SERVER_TIMEOUT
    ) -> None:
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
            # The server answers on its end when it has sent the signal.
            if not readable([receipt], time.monotonic() + timeout):
                raise TimeoutError(f"the fork server did not answer within {timeout:g} s")

    def kill(self) -> None:
        """Have the server kill the process and its process group. This does not wait."""
        if self.fileno() >= 0:
            self._connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kill the process and its process group, and wait until that is done."""
        self.kill()
        deadline = time.monotonic() + _KILL_TIMEOUT
        if self.poll(deadline) is not None and self.fileno() >= 0:
            readable([self], deadline)  # The server hangs up once the group is killed too.
        self._connection.close()


class ForkServer:
    """The caller's handle on the server process. Creating it starts the server."""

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
        """Whether the server still runs and belongs to this process. A forked child needs its own."""
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self, folder: Path, rank: int) -> Process:
        """Start one rank of the program that `launch` has written to `folder`."""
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
        """End the server and remove its folder. This is an exit handler."""
        if self._owner != os.getpid():  # A forked child has inherited this handler.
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
    """This process's fork server, started anew if there is none or it has ended."""
    global _server
    with _lock:
        if _server is None or not _server.is_usable():
            _server = ForkServer()
        return _server
