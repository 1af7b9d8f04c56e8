"""Freezes single threads of this process, while the others run on.

Only ptrace can do that, and only from another process. That process, the tracer, is this file run as a
script. It reads thread ids from its standard input, and answers with one line.
"""

from __future__ import annotations

import ctypes
import errno
import os
import subprocess
import sys
from pathlib import Path

# From <sys/ptrace.h>, <sys/prctl.h> and <sys/wait.h>.
_PTRACE_SEIZE = 0x4206
_PTRACE_INTERRUPT = 0x4207
_PR_SET_PTRACER = 0x59616D61
_WALL = 0x40000000  # Lets `waitpid` wait for a thread.
_FROZEN = "frozen"


def freeze_threads(name: str) -> subprocess.Popen[str]:
    """Freeze this process's threads of that name, and return the tracer.

    They stay frozen until the tracer's standard input is closed, so keep a reference to it. Raises
    PermissionError where ptrace is refused.
    """
    tasks = Path("/proc/self/task").iterdir()
    threads = [task.name for task in tasks if (task / "comm").read_text().strip() == name]
    if not threads:
        raise LookupError(f"this process has no thread named {name}")
    tracer = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert tracer.stdin and tracer.stdout
    # Under Yama, a process must name the child that may trace it. Elsewhere this fails and is not needed.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(tracer.pid))
    print(*threads, file=tracer.stdin, flush=True)
    answer = tracer.stdout.readline().strip()
    if answer != _FROZEN:
        tracer.communicate()
        raise PermissionError(f"ptrace is refused here ({answer or 'the tracer was ended'})")
    return tracer


def _is_parents_thread(parent: int, thread: int) -> bool:
    """Whether `parent` is still this process's parent, and has a thread with this id."""
    return os.path.exists(f"/proc/{parent}/task/{thread}") and os.getppid() == parent


def _trace(parent: int) -> None:
    """The main function of the tracer. When it exits, the kernel lets the threads run again."""
    libc = ctypes.CDLL(None, use_errno=True)
    for thread in map(int, input().split()):
        for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
            # A thread's id can be reused once the thread has ended. Seizing stops nothing but keeps the id
            # from being reused, so the second check settles whose thread is about to be stopped.
            if not _is_parents_thread(parent, thread):
                print(os.strerror(errno.ESRCH))
                return
            if libc.ptrace(request, thread, None, None):
                print(os.strerror(ctypes.get_errno()))
                return
        os.waitpid(thread, _WALL)
    print(_FROZEN, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _trace(int(sys.argv[1]))
