"""The main function of the launcher's fork server: it preloads what a plan lists, and then forks ranks."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator

from hangless.recovery.warm import _messages, _rank
from hangless.recovery.warm._messages import Report, Start
from hangless.recovery.warm._plan import ColdStartError, Plan
from hangless.recovery.warm._preloading import Preloader
from hangless.recovery.warm._torch_import import SERVER_VARIABLE
from hangless.recovery.warm._variables import set_environment
from hangless.system.forks._prctl import signal_on_parent_death
from hangless.system.forks._server import Server


def _drop_output() -> None:
    """The first attempt has shown whatever the imports print.

    The server began with the launcher's streams only so that Python would set `sys.stdout` up for those.
    """
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), 1)
        os.dup2(nothing.fileno(), 2)


@contextlib.contextmanager
def _exit_if_launcher_hangs_up() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        os._exit(0)


def _preload(preloader: Preloader) -> Report:
    try:
        preloader.run()
    except ColdStartError as error:
        return Report(failure=str(error))
    except Exception as error:  # Nobody would see its traceback.
        return Report(failure=f"the fork server failed with {error!r}")
    return Report(preloader.left_out, preloader.is_spoiled)


def main(descriptor: int, launcher: int) -> None:
    """Serves until the launcher has gone. Only the forked ranks return from here."""
    signal_on_parent_death(signal.SIGKILL)  # An import may never return.
    if os.getppid() != launcher:
        os._exit(0)
    requests = socket.socket(fileno=descriptor)
    requests.set_inheritable(False)
    with _exit_if_launcher_hangs_up():
        plan, _ = _messages.receive(requests, Plan)

    _drop_output()
    _rank.set_arguments(plan.command)
    sys.path[:0] = _rank.front_of_path(plan.program)
    set_environment({**plan.environment_at_torch, SERVER_VARIABLE: "1"})
    preloader = Preloader(plan)
    report = _preload(preloader)
    with _exit_if_launcher_hangs_up():
        _messages.send(requests, report)
    if report.failure or report.is_spoiled:
        os._exit(0)

    gc.freeze()  # Otherwise each rank's collector would write to, and so copy, the whole heap.
    server = Server(requests, launcher)
    if server.serve() is None or server.adopter is None:
        os._exit(0)
    with server.adopter, _exit_if_launcher_hangs_up():
        start, (stdout, stderr) = _messages.receive(server.adopter, Start)
    _rank.become_rank(start, stdout, stderr, preloader.written_variables)
    _rank.run_program(plan.program)
