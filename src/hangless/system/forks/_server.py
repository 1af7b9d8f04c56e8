"""The fork server's process: it forks a rank for each request.

Each request brings a socket of its own, the rank's *connection*. The server writes the rank's pid to it, and
later its exit code. The caller writes the signals that it wants sent. When the caller hangs up, the rank is
killed along with its process group. The server has one thread, so forking is safe, and it ends with its
parent.

A rank that the caller *adopts* is forked by a go-between, which ends at once. The kernel then makes the rank
a child of the caller, and the server has no more to do with it.

The fork server of `multiprocessing` would not do. Its ranks leave through `os._exit` and not as a script
does, it takes its list of modules only once, and it leaves a stopped rank behind when the caller is killed.
Messages need no `multiprocessing.connection` either, since a SOCK_SEQPACKET socket keeps them apart.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import json
import os
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hangless.system.forks._prctl import signal_on_parent_death

MAX_MESSAGE_SIZE = 1 << 16  # In bytes.
ADOPT = "adopt"
"""The key that marks the request for a rank which the caller adopts."""


def _reply(connection: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):  # The caller may have hung up.
        connection.send(json.dumps(message).encode())


def _leave_orphan(connection: socket.socket) -> None:
    """Fork, and end this process. It returns in the child, which leads a session and has sent its pid."""
    try:
        if os.fork():
            os._exit(0)
    except OSError as error:
        _reply(connection, error=repr(error))
        os._exit(1)
    os.setsid()  # Before the caller knows the pid, since it may then signal the process group.
    _reply(connection, pid=os.getpid())


@dataclass
class _Child:
    """The server's record of one rank. Until the rank is reaped, no other process can get its pid."""

    pid: int
    connection: socket.socket
    reaped: bool = False
    placeholder: int | None = None  # An unreaped child in the rank's process group. See `_reserve_group`.

    def reap(self, *, killed: bool = False) -> None:
        """If the rank has ended, send its exit code to the caller. Wait for that if it was `killed`."""
        if not self.reaped:
            pid, status = os.waitpid(self.pid, 0 if killed else os.WNOHANG)
            if pid:
                self.reaped = True
                if not killed:
                    self._reserve_group()
                _reply(self.connection, exit_code=os.waitstatus_to_exitcode(status))

    def _reserve_group(self) -> None:
        """Keep the id of the rank's process group from being reused, if the rank left processes in it.

        The id is the rank's pid, which the kernel may give out again once the group is empty. So a child of
        ours joins the group and exits. It stays a member until `release` reaps it.
        """
        try:
            self.placeholder = os.posix_spawn("/bin/sh", ["sh", "-c", ""], {}, setpgroup=self.pid)
        except PermissionError:
            pass  # The group is empty. No group outside the server's session can be joined either.
        except OSError:  # No process can be started, so the id is safe to use only now.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def send_signal(self, number: int, *, to_main_thread: bool) -> None:
        if self.reaped:  # The pid may be another process's by now.
            return
        libc = ctypes.CDLL(None)
        if to_main_thread and hasattr(libc, "tgkill"):
            libc.tgkill(self.pid, self.pid, number)
        else:
            os.kill(self.pid, number)

    def kill(self) -> None:
        """Kill the rank and whatever is left in its process group."""
        if not self.reaped:
            os.kill(self.pid, signal.SIGKILL)
        elif self.placeholder is None:
            return  # The group was empty when the rank ended, and its id may have been reused.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def release(self) -> None:
        """Wait for the killed rank, and give up its pid and its group's id."""
        self.reap(killed=True)
        if self.placeholder is not None:
            os.waitpid(self.placeholder, 0)


class Server:
    """The event loop: it forks ranks, signals them and reports how they ended."""

    def __init__(
        self,
        requests: socket.socket,
        parent: int,
        before_fork: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> None:
        """`before_fork` is called with each request. If it raises, the caller is given the traceback."""
        self._requests = requests
        self._parent = parent
        self._before_fork = before_fork
        self.adopter: socket.socket | None = None
        """In an adopted rank, its connection. The rank must do nothing until the caller has written to it."""
        self._children: list[_Child] = []
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector = selectors.PollSelector()  # Unlike epoll, it shares no state with a forked child.
        self._selector.register(requests, selectors.EVENT_READ)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        # Only a handled signal writes to the wake-up socket.
        self._earlier_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        # This signal only wakes the loop, which then checks the parent. It must not be fatal, because
        # the kernel also sends it when just the thread that started the server ends.
        signal_on_parent_death(signal.SIGCHLD)

    def serve(self) -> dict[str, Any] | None:
        """Run the loop.

        This returns in each forked child, with the child's request. In the server it returns None, once the
        caller has gone. A rank should end by returning from the server's main function, so that the
        interpreter itself ends it, as it would a script.
        """
        while os.getppid() == self._parent:
            for key, _ in self._selector.select():
                if key.fileobj is self._wakeup_reader:
                    self._wakeup_reader.recv(MAX_MESSAGE_SIZE)
                    self._reap()
                elif key.fileobj is self._requests:
                    data, descriptors, _, _ = socket.recv_fds(self._requests, MAX_MESSAGE_SIZE, 1)
                    if not data:
                        return None
                    request: dict[str, Any] = json.loads(data)
                    fork = self._fork_for_adoption if request.get(ADOPT) else self._fork_rank
                    if fork(request, socket.socket(fileno=descriptors[0])):
                        return request
                else:
                    self._read_from_caller(key.data)
        return None

    def stop(self) -> None:
        self._kill_and_remove(list(self._children))

    def _fork_rank(self, request: dict[str, Any], connection: socket.socket) -> bool:
        """Fork a rank. Returns True in the rank, and False in the server."""
        server = os.getpid()
        try:
            self._before_fork(request)
            pid = os.fork()
        except Exception:
            _reply(connection, error=traceback.format_exc()[-4000:])
            connection.close()
            return False
        if pid == 0:
            connection.close()
            self._become_rank(server)
            return True
        child = _Child(pid, connection)
        self._children.append(child)
        self._selector.register(connection, selectors.EVENT_READ, child)
        _reply(connection, pid=pid)
        return False

    def _fork_for_adoption(self, request: dict[str, Any], connection: socket.socket) -> bool:
        """Fork a rank that the caller adopts. Returns True in the rank, and False in the server."""
        try:
            self._before_fork(request)
            go_between = os.fork()
        except Exception as error:
            _reply(connection, error=repr(error))
        else:
            if go_between == 0:
                _leave_orphan(connection)
                self._drop_servers_state()
                self.adopter = connection
                return True
            with contextlib.suppress(ChildProcessError):
                os.waitpid(go_between, 0)
            _reply(connection, is_orphan=True)
        connection.close()
        return False

    def _become_rank(self, server: int) -> None:
        """In a new child, arrange to die with the server, and lead a process group of its own."""
        signal_on_parent_death(signal.SIGKILL)
        if os.getppid() != server:  # It died before the line above took effect.
            os._exit(1)
        os.setpgid(0, 0)
        self._drop_servers_state()

    def _drop_servers_state(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._earlier_handler or signal.SIG_DFL)
        for end in (
            self._requests,
            self._wakeup_reader,
            self._wakeup_writer,
            *(child.connection for child in self._children),
        ):
            end.close()
        if "triton" in sys.modules:  # At exit it reports frozen objects, which are never collected, as leaks.
            atexit.register(gc.unfreeze)

    def _read_from_caller(self, child: _Child) -> None:
        """Send the signal that the caller asks for, or kill the rank if the caller has hung up."""
        try:
            data, receipts, _, _ = socket.recv_fds(child.connection, MAX_MESSAGE_SIZE, 1)
        except ConnectionError:  # It hung up without reading the exit code.
            data = b""
        if not data:
            self._kill_and_remove([child])
            return
        request = json.loads(data)
        child.send_signal(request["signal"], to_main_thread=request["to_main_thread"])
        for receipt in receipts:
            # A byte, because a child that the caller has forked may keep this end open too.
            with socket.socket(fileno=receipt) as connection, contextlib.suppress(OSError):
                connection.send(b"!", socket.MSG_NOSIGNAL)

    def _reap(self) -> None:
        for child in self._children:
            child.reap()

    def _kill_and_remove(self, children: list[_Child]) -> None:
        for child in children:
            child.kill()
        for child in children:
            child.release()
            self._selector.unregister(child.connection)
            child.connection.close()
            self._children.remove(child)
