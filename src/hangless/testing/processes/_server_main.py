"""The main function of the harness's fork server, which imports what its caller has asked to preload."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

from hangless.system.forks._server import Server
from hangless.testing.processes._program import run_program


def _reset_signals() -> None:
    """Undo what was inherited: `nohup` and a shell's `&` leave signals ignored across exec."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores these two.
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _import_missing(modules: list[str], path: list[str]) -> None:
    """Import those of `modules` that are still missing, with the caller's import path."""
    if missing := [name for name in modules if name not in sys.modules]:
        sys.path[:] = path
        importlib.invalidate_caches()
        for name in missing:
            importlib.import_module(name)
        gc.freeze()  # Otherwise each rank's collector would write to, and so copy, the whole heap.


def main(descriptor: int, parent: int, folder: str, modules: list[str]) -> None:
    """Serve until the caller has gone. Only the forked ranks return from here."""
    _reset_signals()
    requests = socket.socket(fileno=descriptor)
    server = Server(requests, parent, lambda request: _import_missing(request["preload"], request["path"]))
    with contextlib.suppress(Exception):  # The first request tries again, and reports the error.
        _import_missing(modules, list(sys.path))
    request = server.serve()
    if request is None:
        server.stop()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
    run_program(Path(request["folder"]), request["rank"])
