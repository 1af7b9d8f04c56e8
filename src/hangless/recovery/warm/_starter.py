"""The launcher's side of warm starts."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from msgspec.structs import replace

from hangless.recovery.warm import _messages
from hangless.recovery.warm._imports import Description
from hangless.recovery.warm._messages import Report, Start
from hangless.recovery.warm._plan import ColdStartError, Plan, Program, make_plan, parse_command
from hangless.recovery.warm._spares import Spares
from hangless.system._json import from_json
from hangless.system._threads import start_thread
from hangless.system.forks._adopted import AdoptedProcess
from hangless.system.forks._forks import ForkServer, ServerEndedError

# Seconds that restarts wait, in all, for a server that is still importing.
_IMPORT_TIMEOUT = 60.0
# Seconds that `close` waits for the killed processes to end.
_CLOSE_TIMEOUT = 10.0
# Each server finds most of what the next must leave out, so more than three are rarely needed.
_MAX_SERVERS = 6
_MAX_REASONS_SHOWN = 3
_SERVER_ENDED = "the fork server has ended"


def _is_plain_source(program: Program) -> bool:
    """Python also runs folders, archives and compiled files, and has its own words for a missing script."""
    if program.is_module:
        return True
    path = program.target
    return os.path.isfile(path) and not path.endswith(".pyc") and not zipfile.is_zipfile(path)


class WarmStarter:
    """Starts ranks as forks of a server that has imported what the first attempt did.

    One thread at a time may call `start`. Any thread may call `prepare` and `close`.
    """

    def __init__(self, notify: Callable[[str], None]) -> None:
        """`notify` is called from `start`, once for each thing that makes restarts slower."""
        self._notify = notify
        self._notified: set[str] = set()
        self._lock = threading.Lock()  # Guards the next three, so that `close` misses no server.
        self._is_closed = False
        self._thread: threading.Thread | None = None
        self._server: ForkServer | None = None
        self._is_settled = threading.Event()  # Set once the next two say whether the server can be used.
        self._plan: Plan | None = None
        self._failure = ""
        self._import_deadline: float | None = None
        self._spares = Spares()

    def prepare(self, descriptions: Sequence[str]) -> None:
        """Starts the server in the background, from what `describe_imports` gave in some local ranks.

        Only the first call that has a description counts.
        """
        with self._lock:
            if self._thread or self._is_closed or not descriptions:
                return
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                self._thread = start_thread("warm", self._keep_server, list(descriptions))

    def start(
        self, args: Sequence[str], env: Mapping[str, str], stdout: IO[Any] | None, stderr: IO[Any] | None
    ) -> AdoptedProcess | None:
        """Does what `Popen` would with these and `start_new_session`. None if the rank must start cold."""
        if self._thread is None or self._is_closed:
            return None
        try:
            if not _is_plain_source(parse_command(args)[0]):
                raise ColdStartError("the script is not a file of Python source")
            plan = self._await_server()
            plan.check_start(args, env)
            outputs = [stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
            process = self._start_spare(Start(list(args), dict(env)), outputs)
        except ColdStartError as reason:
            self._notify_once(f"ranks restart cold, which is slower: {reason}")
            return None
        if reasons := list(dict.fromkeys(plan.left_out.values())):
            shown = "; ".join(reasons[:_MAX_REASONS_SHOWN])
            more = "; and more" if len(reasons) > _MAX_REASONS_SHOWN else ""
            self._notify_once(f"each restart imports some modules anew, which is slower: {shown}{more}")
        return process

    def is_server(self, pid: int) -> bool:
        """Whether this is the server's pid. If it were reaped elsewhere, a later kill could hit another."""
        with self._lock:
            return self._server is not None and self._server.pid == pid

    def close(self) -> None:
        """Ends the server and its spares. The ranks that have been started go on."""
        with self._lock:
            self._is_closed = True
            if self._server:
                self._server.hang_up()
        self._spares.close()
        if self._thread:
            self._thread.join(_CLOSE_TIMEOUT)

    def _notify_once(self, text: str) -> None:
        if text not in self._notified:
            self._notified.add(text)
            self._notify(text)

    def _await_server(self) -> Plan:
        if self._import_deadline is None:
            self._import_deadline = time.monotonic() + _IMPORT_TIMEOUT
        if not self._is_settled.wait(max(self._import_deadline - time.monotonic(), 0)):
            raise ColdStartError(f"the fork server is still importing after {_IMPORT_TIMEOUT:g} s")
        if self._plan is None:
            raise ColdStartError(self._failure or _SERVER_ENDED)
        return self._plan

    def _start_spare(self, start: Start, outputs: list[int]) -> AdoptedProcess:
        while spare := self._spares.take():
            try:
                with spare.connection:
                    _messages.send(spare.connection, start, outputs)
            except ConnectionError:  # Something has killed it while it waited.
                spare.discard()
            except OSError as error:
                spare.discard()
                raise ColdStartError(f"a forked rank could not be started: {error}") from None
            else:
                return spare.process
        raise ColdStartError(self._failure or _SERVER_ENDED)

    def _keep_server(self, descriptions: list[str]) -> None:
        """The thread that starts and ends the servers. The kernel kills one whose thread ends first."""
        try:
            plan = make_plan([from_json(text, Description) for text in descriptions])
            for _attempt in range(_MAX_SERVERS):
                with self._new_server(plan) as server:
                    _messages.send(server.requests, plan)
                    report, _ = _messages.receive(server.requests, Report)
                    if report.failure:
                        raise ColdStartError(report.failure)
                    plan = replace(plan, left_out=report.left_out)
                    if not report.is_spoiled:
                        self._plan = plan
                        self._is_settled.set()
                        self._spares.keep_filled(server, plan.local_world_size)
                        return
            raise ColdStartError("too many of their modules cannot be imported ahead of time")
        except ColdStartError as reason:
            self._failure = str(reason)
        except (ConnectionError, ServerEndedError):
            self._failure = _SERVER_ENDED
        except (OSError, RuntimeError, ValueError) as error:
            self._failure = f"the fork server failed: {error}"
        finally:
            self._spares.close()  # Only now, so that a `start` that waits for a spare finds the reason.
            self._is_settled.set()

    @contextlib.contextmanager
    def _new_server(self, plan: Plan) -> Iterator[ForkServer]:
        with self._lock:
            if self._is_closed:
                raise ServerEndedError
            server = ForkServer("hangless.recovery.warm._server_main", [], plan.environment_at_start)
            self._server = server
        try:
            yield server
        finally:
            with self._lock:
                self._server = None
            server.kill()
