"""Two ways to read a rank's stacks without its watchdog: py-spy, and a signal to `faulthandler`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from typing import Any

from hangless import _native
from hangless.monitor.local._observer import RankProcess
from hangless.record._frames import make_frame, shortened
from hangless.record._reader import Header
from hangless.record._snapshot import Frame, Thread
from hangless.record._traces import CALLBACK_THREAD
from hangless.system import _procfs as procfs
from hangless.system._paths import is_our_file

# One frame, as `faulthandler` writes it.
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
# A thread that has not written its stack by then is left out. It is short, because a verdict is waiting.
_DUMP_TIMEOUT = 0.15
# A dump is complete once the file has grown, and has then kept its size for this long.
_DUMP_POLL_INTERVAL = 0.01
# After this, py-spy is killed. It may need seconds to read native frames.
_PY_SPY_TIMEOUT = 10.0
_MAX_DUMPED_THREADS = 4  # Besides the main thread.
_MAX_CHILDREN = 8


def find_py_spy() -> str | None:
    """The path of py-spy, which is optional. It may be in a virtual environment that is not on PATH."""
    beside_python = os.path.dirname(sys.executable)
    return shutil.which("py-spy", path=os.pathsep.join([beside_python, os.environ.get("PATH", "")]))


def py_spy_threads(py_spy: str, pid: int, libraries: tuple[str, ...], *, native: bool) -> list[Thread]:
    """Reads the threads that run a process's own code, the main one first. Empty where ptrace is forbidden.

    Reading native frames pauses the process for a moment. Python frames alone are read while it runs.
    """

    def is_main(thread: dict[str, Any]) -> bool:
        return bool(thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread")

    option = "--native" if native else "--nonblocking"
    command = [py_spy, "dump", "--json", "--full-filenames", option, "--pid", str(pid)]
    try:
        dump = json.loads(subprocess.run(command, capture_output=True, timeout=_PY_SPY_TIMEOUT).stdout)
        threads = [
            Thread(
                thread["thread_name"] or str(thread["os_thread_id"]),
                shortened([_py_spy_frame(frame, libraries) for frame in reversed(thread["frames"])]),
                holds_gil=thread["owns_gil"],
            )
            for thread in sorted(dump, key=is_main, reverse=True)
        ]
    except (OSError, ValueError, LookupError, subprocess.TimeoutExpired):
        return []
    return [thread for thread in threads if not thread.name.startswith("hangless-") or _runs_callback(thread)]


def _runs_callback(thread: Thread) -> bool:
    """Whether this thread of ours is running a future's callback, which is the program's code."""
    python = (frame.file for frame in thread.frames if frame.file.endswith((".py", ">")))
    others = (file for file in python if not (is_our_file(file) or file.endswith("/threading.py")))
    return thread.name == CALLBACK_THREAD and any(others)


def _py_spy_frame(fields: dict[str, str], libraries: tuple[str, ...]) -> Frame:
    is_native = fields["module"] is not None
    # py-spy may say "Model.forward" where a rank says "forward", and equal frames must look equal.
    function = fields["name"] if is_native else fields["name"].rpartition(".")[2]
    frame = make_frame(fields["filename"], int(fields["line"]), function, libraries)
    return Frame(frame.file, frame.line, frame.function, frame.library or is_native)


def py_spy_children(py_spy: str, pid: int, libraries: tuple[str, ...]) -> list[Thread]:
    """Reads the main thread of each of a rank's first child processes, such as data loader workers."""
    import psutil  # Here, so that a monitor with nothing to report never loads it.

    workers = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children()[:_MAX_CHILDREN]:
            if "resource_tracker" not in " ".join(child.cmdline()):
                threads = py_spy_threads(py_spy, child.pid, libraries, native=False)
                workers += [Thread(f"pid {child.pid}", thread.frames) for thread in threads[:1]]
    return workers


def dump_threads(
    process: RankProcess, header: Header, dump_fd: int, libraries: tuple[str, ...]
) -> list[Thread]:
    """Signals the main thread, and the threads that are running, to write their stacks. Needs no ptrace.

    Each thread is signalled on its own, because dumping all threads from one can crash the process.
    The caller holds `process.dump_lock`.
    """
    pid = process.peer.pid
    gil_held = process.gil_held
    if not header.dump_signal or not procfs.has_signal_handler(pid, header.dump_signal):
        return []  # Without a handler, the signal would kill the rank.
    running = [thread for thread in procfs.running_threads(pid) if thread != header.watchdog_thread]
    others = [thread for thread in running if thread != pid][:_MAX_DUMPED_THREADS]
    stacks = {
        thread: _dump_thread(pid, thread, header.dump_signal, dump_fd, libraries)
        for thread in [pid, *others]
        # The rank's pidfd cannot signal a chosen thread, so the pid is checked before each signal.
        if process.owns_pid()
    }
    running_with_stack = [thread for thread in running if stacks.get(thread)]
    return [
        Thread(
            "MainThread" if thread == pid else f"thread {thread}",
            frames,
            holds_gil=gil_held and running_with_stack == [thread],
        )
        for thread, frames in stacks.items()
        if frames
    ]


def _dump_thread(
    pid: int, thread: int, signal_number: int, dump_fd: int, libraries: tuple[str, ...]
) -> tuple[Frame, ...]:
    """Signals one thread, and parses what it appends to the dump file."""
    start = os.fstat(dump_fd).st_size
    try:
        _native.signal_thread(pid, thread, signal_number)
    except OSError:
        return ()
    size = start
    deadline = time.monotonic() + _DUMP_TIMEOUT
    while time.monotonic() < deadline:
        time.sleep(_DUMP_POLL_INTERVAL)
        before, size = size, os.fstat(dump_fd).st_size
        if size > start and size == before:
            break
    lines = _DUMPED_FRAME.findall(os.pread(dump_fd, size - start, start).decode(errors="replace"))
    return shortened(
        [
            make_frame(file, int(line) if line.isdigit() else 0, function, libraries)
            for file, line, function in reversed(lines)
        ]
    )
