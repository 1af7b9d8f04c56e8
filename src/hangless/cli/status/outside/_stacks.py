"""Reads a process's stacks, and says what one shows: the user's line, and any wait for other ranks."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from hangless.cli.status.outside._process import NCCL_THREAD, Process
from hangless.monitor.local._stack_dump import py_spy_children, py_spy_threads
from hangless.record._frames import installed_path
from hangless.record._snapshot import Frame, Thread
from hangless.system._paths import PACKAGE_ROOT, is_our_file

Stack = tuple[Frame, ...]

BACKWARD = "backward"
WORK_WAIT = "Work.wait"

# The standard library of any Python, since the job's may not be ours.
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+t?/")
# Checkpoints and the launcher are part of torch.distributed, but their own code waits for no rank.
_DISTRIBUTED = re.compile(r"/torch/(distributed/(?!checkpoint/|elastic/)|nn/parallel/distributed\.py)")
_AUTOGRAD = ("/torch/autograd/graph.py", "/torch/autograd/__init__.py")
# These calls are native and have no frame, so only the text of the calling line shows them.
_WAIT_FOR_WORK = re.compile(r"\.wait\(\)")
_WAIT_FOR_GPU = re.compile(r"[._](item|cpu|tolist|synchronize)\(")


def read_threads(py_spy: str, process: Process) -> list[Thread]:
    """The process's threads, the main one first. Empty if they cannot be read. The process is not paused."""
    return _marked(py_spy_threads(py_spy, process.pid, _libraries(process), native=False))


def read_workers(py_spy: str, process: Process) -> list[Thread]:
    """The main threads of the process's first children."""
    return _marked(py_spy_children(py_spy, process.pid, _libraries(process)))


def _libraries(process: Process) -> tuple[str, ...]:
    """What is not the user's code, besides the standard library and installed packages."""
    is_typed_in = "-c" in process.command[:3] and not process.is_from_multiprocessing
    generated = "" if is_typed_in else "<string>"
    return tuple(filter(None, (os.path.join(PACKAGE_ROOT, ""), process.torch_folder, generated)))


def _marked(threads: list[Thread]) -> list[Thread]:
    """The same threads, with the frames of the standard library marked as such."""

    def mark(frame: Frame) -> Frame:
        return replace(frame, library=True) if _STANDARD_LIBRARY.search(frame.file) else frame

    return [replace(thread, frames=tuple(map(mark, thread.frames))) for thread in threads]


def users_line(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code. In a program that is itself installed, the innermost of all."""
    own = [frame for frame in stack if not frame.library] or stack
    return own[-1] if own else None


def up_to_the_call(stack: Stack) -> Stack:
    """The stack without what happens inside a call of torch.distributed, which may poll as it waits."""
    return stack[: len(stack) - len(_call_frames(stack)) + 1]


def _call_frames(stack: Stack) -> Stack:
    """The innermost frames, if they are those of a call of torch.distributed. Otherwise none."""
    start = len(stack)
    for index in reversed(range(len(stack))):
        file = stack[index].file
        is_ours = stack[index].library and (is_our_file(file) or installed_path(file).startswith("hangless/"))
        if _DISTRIBUTED.search(file):
            start = index
        elif not (is_ours or file.endswith("/torch/_ops.py")):
            break
    return stack[start:]


def waiting_call(stack: Stack, process: Process) -> str | None:
    """The name of the call in which this stack may be waiting for other ranks, if it is in one."""
    if not stack:
        return None
    if frames := _call_frames(stack):
        return _call_name(frames)
    innermost = stack[-1]
    if innermost.file.endswith(_AUTOGRAD):
        return BACKWARD
    source = _source_line(innermost, process)
    if _WAIT_FOR_WORK.search(source):
        return WORK_WAIT
    # NCCL's calls return at once. The rank then waits wherever it next needs a result from the GPU.
    found = _WAIT_FOR_GPU.search(source) if uses_nccl(process) else None
    return found[1] if found else None


def uses_nccl(process: Process) -> bool:
    return any(name.startswith(NCCL_THREAD) for name in process.thread_names.values())


def _call_name(frames: Sequence[Frame]) -> str:
    """The outermost function that is no decorator. DDP's `forward` is told from the model's."""
    frame = next((frame for frame in frames if frame.function != "wrapper"), frames[0])
    return f"DDP's {frame.function}" if "/nn/parallel/" in frame.file else frame.function


def _source_line(frame: Frame, process: Process) -> str:
    """The frame's line without its comment, from the file as the process sees it. Empty if there is none."""
    base = "root" if os.path.isabs(frame.file) else "cwd"
    path = f"/proc/{process.pid}/{base}/{frame.file}"
    return linecache.getline(path, frame.line).partition("#")[0] if os.path.isfile(path) else ""
