"""Reads the stacks of a rank that has no watchdog, because it has not joined the job or has left it."""

from __future__ import annotations

import contextlib

from hangless.monitor.local import _stack_dump as stack_dump
from hangless.monitor.local._observer import RankProcess
from hangless.record._frames import library_folders
from hangless.record._reader import Header
from hangless.record._run_folder import ProcessState, RunFolder
from hangless.record._snapshot import Thread


def threads_without_watchdog(process: RankProcess, py_spy: str | None) -> list[Thread]:
    """Uses py-spy, or else the signal for which the rank set a handler as it imported torch. It blocks."""
    pid = process.peer.pid
    folder = RunFolder.inherited()
    state = folder.state_of(pid) if folder else ProcessState()
    libraries = state.libraries or library_folders()
    if py_spy and process.owns_pid():
        threads = stack_dump.py_spy_threads(py_spy, pid, libraries, native=False)
        if threads:
            return threads
    if folder is None or process.stopped:  # It cannot answer a signal.
        return []
    header = Header._make(0 for _ in Header._fields)._replace(dump_signal=state.dump_signal)
    with contextlib.suppress(OSError), process.dump_lock, folder.dump_path(pid).open("rb") as dump:
        return stack_dump.dump_threads(process, header, dump.fileno(), libraries)
    return []
