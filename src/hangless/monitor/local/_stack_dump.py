"""Stacks of a rank that cannot hand them over, and of its child processes."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable

from hangless import _native
from hangless.record._frames import make_frame
from hangless.record._snapshot import Frame, Thread
from hangless.system import _procfs as process

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_DUMP_PATIENCE = 0.15
_SPY_PATIENCE = 10.0
_MOST_THREADS = 4
_MOST_WORKERS = 8
_DEEPEST = 64


def find_py_spy() -> str | None:
    beside_python = os.path.dirname(sys.executable)
    return shutil.which("py-spy", path=os.pathsep.join([beside_python, os.environ.get("PATH", "")]))


def _spy(py_spy: str, pid: int, option: str, libraries: tuple[str, ...]) -> list[Thread]:
    """The main thread comes first. Empty where ptrace is not allowed."""
    command = [py_spy, "dump", "--json", "--full-filenames", option, "--pid", str(pid)]
    try:
        dump = json.loads(subprocess.run(command, capture_output=True, timeout=_SPY_PATIENCE).stdout)
        return [
            Thread(
                thread["thread_name"] or str(thread["os_thread_id"]),
                tuple(_spied_frame(frame, libraries) for frame in reversed(thread["frames"][:_DEEPEST])),
                holds_gil=thread["owns_gil"],
            )
            for thread in sorted(
                dump, key=lambda t: t["os_thread_id"] != pid and t["thread_name"] != "MainThread"
            )
            if not (thread["thread_name"] or "").startswith("hangless-")
        ]
    except (OSError, ValueError, LookupError, subprocess.TimeoutExpired):
        return []


def _spied_frame(frame: dict[str, str], libraries: tuple[str, ...]) -> Frame:
    made = make_frame(frame["filename"], int(frame["line"]), frame["name"], libraries)
    is_native = frame["module"] is not None
    return Frame(made.file, made.line, made.function, made.library or is_native)


def spied_threads(py_spy: str, pid: int, libraries: tuple[str, ...], *, native: bool) -> list[Thread]:
    """Native frames need the process paused for a moment; the others are read while it runs."""
    return _spy(py_spy, pid, "--native" if native else "--nonblocking", libraries)


def spied_workers(py_spy: str, pid: int, libraries: tuple[str, ...]) -> list[Thread]:
    import psutil

    workers = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children()[:_MOST_WORKERS]:
            if "resource_tracker" not in " ".join(child.cmdline()):
                threads = spied_threads(py_spy, child.pid, libraries, native=False)
                workers += [Thread(f"pid {child.pid}", thread.frames) for thread in threads[:1]]
    return workers


def _dump(pid: int, thread: int, number: int, dump_fd: int, libraries: tuple[str, ...]) -> tuple[Frame, ...]:
    """A signal makes one thread write its own stack. Dumping all at once can crash the process."""
    start = size = os.fstat(dump_fd).st_size
    try:
        _native.signal_thread(pid, thread, number)
    except OSError:
        return ()
    deadline = time.monotonic() + _DUMP_PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.01)
        before, size = size, os.fstat(dump_fd).st_size
        if start < size == before:
            break
    lines = _DUMPED_FRAME.findall(os.pread(dump_fd, size - start, start).decode(errors="replace"))
    return tuple(
        make_frame(file, int(line) if line.isdigit() else 0, function, libraries)
        for file, line, function in reversed(lines[:_DEEPEST])
    )


def dumped_threads(
    pid: int,
    number: int,
    dump_fd: int,
    watchdog: int,
    gil_held: bool,
    libraries: tuple[str, ...],
    owns_pid: Callable[[], bool],
) -> list[Thread]:
    """The main thread, and those that are running. Needs no ptrace."""
    if not number or not process.catches(pid, number):
        return []
    running = [thread for thread in process.running_threads(pid) if thread != watchdog]
    others = [thread for thread in running if thread != pid][:_MOST_THREADS]
    stacks = {
        thread: _dump(pid, thread, number, dump_fd, libraries) for thread in [pid, *others] if owns_pid()
    }
    busy = [thread for thread in running if stacks.get(thread)]
    return [
        Thread(
            "MainThread" if thread == pid else f"thread {thread}",
            frames,
            holds_gil=gil_held and busy == [thread],
        )
        for thread, frames in stacks.items()
        if frames
    ]
