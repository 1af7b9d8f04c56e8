"""The caller's side of a fork server."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol, TypeVar

from hangless.system.forks._adopted import AdoptedProcess
from hangless.system.forks._prctl import adopting_orphans
from hangless.system.forks._server import ADOPT, MAX_MESSAGE_SIZE

# Seconds until a request to the server raises TimeoutError. The server answers only between imports, and
# importing torch from a cold network disk takes minutes.
_SERVER_TIMEOUT = 300.0
# Seconds until `close` stops waiting for a killed rank, which may be stuck in the kernel.
_KILL_TIMEOUT = 30.0
_BOOT_SCRIPT = str(Path(__file__).with_name("_boot.py"))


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


class ServerEndedError(RuntimeError):
    """The server has ended, and so cannot answer a request."""


class ForkServer:
    """The caller's handle on a server process. Creating it starts the server."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[object],
        environment: Mapping[str, str],
        *,
        path: Sequence[str] | None = None,
        log: Path | None = None,
    ) -> None:
        """The server calls `main(its socket's descriptor, the caller's pid, *arguments)` in `module`.

        `path` replaces its `sys.path`. With a `log`, it writes there and has no input. Without one, it has
        the caller's standard streams.
        """
        self._owner = os.getpid()
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        boot = json.dumps([path, module, [theirs.fileno(), self._owner, *arguments]])
        with theirs, log.open("ab") if log else contextlib.nullcontext() as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", _BOOT_SCRIPT, boot],
                env=environment,
                stdin=subprocess.DEVNULL if log else None,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the caller, which then ends its ranks.
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_usable(self) -> bool:
        """Whether the server still runs and belongs to this process. A forked child needs its own."""
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self, request: Mapping[str, object]) -> Process:
        """Start a rank as the server's child. In it, `Server.serve` returns `request`."""
        connection = self._send_request(request)
        try:
            return Process(_await_reply(connection, _SERVER_TIMEOUT)["pid"], connection)
        except BaseException:
            connection.close()
            raise

    def adopt(self, timeout: float) -> tuple[AdoptedProcess, socket.socket]:
        """Start a rank as a child of this process, in a session of its own. One thread at a time may do so.

        This also returns the other end of the rank's `Server.adopter`, on which to tell the rank to begin.
        """
        with contextlib.ExitStack() as on_error:
            with adopting_orphans():  # For no longer, or the daemons that ranks start would be ours too.
                connection = on_error.enter_context(self._send_request({ADOPT: True}))
                # The rank sends its pid, and the server says when the go-between has ended.
                replies = _await_reply(connection, timeout) | _await_reply(connection, timeout)
            pid = replies["pid"]
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # Raises unless it is our child.
            on_error.pop_all()
        return AdoptedProcess(pid), connection

    def _send_request(self, request: Mapping[str, object]) -> socket.socket:
        """Ask for a rank, and return its connection."""
        connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.suppress(ConnectionError):  # The connection then shows that it has ended.
            socket.send_fds(self.requests, [json.dumps(request).encode()], [theirs.fileno()])
        return connection

    def hang_up(self) -> None:
        """Tell the server to end, and wake any thread that reads `requests`. This does not wait."""
        with contextlib.suppress(OSError):  # It is closed already.
            self.requests.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        """Kill the server and whatever its imports have started, and wait for it."""
        if self._process.returncode is None:  # Until it is reaped, the id of its group cannot be reused.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.requests.close()

    def stop(self) -> None:
        """End the server, and with it the ranks that are its children."""
        self.hang_up()
        self.requests.close()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:  # It is busy importing. Its ranks die with it.
            self._process.kill()
            self._process.wait()


def _await_reply(connection: socket.socket, timeout: float) -> dict[str, Any]:
    """The next message about a rank that is being started. Raises if there will be no such rank."""
    if not readable([connection], time.monotonic() + timeout):
        raise TimeoutError(f"the fork server did not answer within {timeout:g} s")
    reply = _receive(connection)
    if not reply:
        raise ServerEndedError("the fork server could not start a rank: it ended.")
    if "error" in reply:
        raise RuntimeError(f"the fork server could not start a rank: {reply['error']}")
    return reply
