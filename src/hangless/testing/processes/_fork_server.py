"""The harness's fork server. Each process starts one, when it first needs it."""

from __future__ import annotations

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

from hangless.system._locks import process_lock
from hangless.system.forks._forks import ForkServer, Process, ServerEndedError
from hangless.testing.processes._preload import preloaded

_lock = process_lock()  # Guards `_server`, so that two threads do not each start one.
_server: HarnessServer | None = None


def import_path() -> list[str]:
    """`sys.path` with absolute entries, for a process that may run in another folder."""
    return [os.path.abspath(entry) for entry in sys.path]


class HarnessServer(ForkServer):
    """A fork server with a folder for the files of its launches. It is stopped at exit."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hangless-ranks-"))
        self._log = self.folder / "server.log"
        super().__init__(
            "hangless.testing.processes._server_main",
            [str(self.folder), preloaded()],
            # Thread pools that start on import would not survive the fork.
            {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            path=import_path(),
            log=self._log,
        )
        atexit.register(self._at_exit)

    def fork_rank(self, folder: Path, rank: int) -> Process:
        """Start one rank of the program that `launch` has written to `folder`."""
        request = {"preload": preloaded(), "path": import_path(), "folder": str(folder), "rank": rank}
        try:
            return self.fork(request)
        except ServerEndedError as error:
            raise RuntimeError(f"{error} {self._log.read_text(errors='replace')}") from None

    def _at_exit(self) -> None:
        if self._owner == os.getpid():  # A forked child inherits this handler.
            self.stop()
            shutil.rmtree(self.folder, ignore_errors=True)


def fork_server() -> HarnessServer:
    """This process's fork server, started anew if there is none or it has ended."""
    global _server
    with _lock:
        if _server is None or not _server.is_usable():
            _server = HarnessServer()
        return _server
