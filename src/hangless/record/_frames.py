"""Turns Python's frames into recorded ones, and tells the user's code from that of libraries.

There are two kinds of library. The runtime is what lies beneath every call: Python's own library, torch and
hangless. Any other installed package, such as a trainer, stands between the user's code and the runtime.
"""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from types import FrameType

from hangless.record._snapshot import Frame
from hangless.system._paths import PACKAGE_ROOT

API_FILES = ("/distributed/distributed_c10d.py", "/distributed/c10d_logger.py")
"""The files of torch.distributed's own functions, such as `all_reduce`."""
_COMMANDS = os.path.join(PACKAGE_ROOT, "cli", "")  # The demo and the benchmarks are users like any other.
# Compiled graphs, the wrapper of torch's deprecated functions, and the test runner.
_OTHER_RUNTIME_PATHS = ("/torchinductor_", "/typing_extensions.py", "/_pytest/", "/pluggy/")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")
_MAX_FRAMES = 96
"""The most frames kept of one stack, so that a runaway recursion does not make a huge note."""


def library_folders() -> tuple[str, ...]:
    """The folders of the runtime. Torch's is among them only if torch is imported."""
    folders = [PACKAGE_ROOT, sysconfig.get_path("stdlib"), *getattr(sys.modules.get("torch"), "__path__", ())]
    return (*(os.path.join(folder, "") for folder in folders), *([] if _is_typed_in() else ["<string>"]))


def _is_typed_in() -> bool:
    """Whether the user's program is a `python -c` command.

    If not, the file "<string>" holds generated code, such as the `__init__` of a trainer's dataclass.
    """
    # A process that multiprocessing has spawned begins with a command that is not the user's.
    is_spawned = any(argument.startswith("from multiprocessing.") for argument in sys.orig_argv)
    return not hasattr(sys.modules.get("__main__"), "__file__") and not is_spawned


def is_runtime(file: str, folders: Iterable[str]) -> bool:
    """Whether this file is Python's, torch's or ours. `folders` are the rank's `library_folders`."""
    if file.startswith(("<frozen", "<eval_with_key>")) or any(part in file for part in _OTHER_RUNTIME_PATHS):
        return True
    if file.startswith(_COMMANDS):
        return False
    # Installed packages may lie inside the standard library's folder.
    relative_paths = (file[len(folder) :] for folder in folders if file.startswith(folder))
    return any(not path.startswith("site-packages/") for path in relative_paths)


def installed_path(file: str) -> str:
    """The path of an installed file from its package on, as in "deepspeed/comm/torch.py". Else empty."""
    found = _INSTALLED.match(file)
    return found[1] if found else ""


def is_library(file: str, folders: Iterable[str]) -> bool:
    """Whether this file's code is not the user's."""
    return is_runtime(file, folders) or (bool(installed_path(file)) and not file.startswith(_COMMANDS))


def sanitize(text: str, limit: int = 1000) -> str:
    """Makes text from the user's program fit to store: it can be of any length, and hold lone surrogates."""
    shortened = text if len(text) <= limit else f"{text[: limit - 3]}..."
    return shortened.encode(errors="backslashreplace").decode()


def make_frame(file: str, line: int | None, function: str, folders: Iterable[str]) -> Frame:
    return Frame(sanitize(file, 300), line or 0, sanitize(function, 200), is_library(file, folders))


def shortened(frames: Sequence[Frame], limit: int = _MAX_FRAMES) -> tuple[Frame, ...]:
    """At most `limit` frames of a stack: both its ends, and the user's innermost frame with the next one."""
    if len(frames) <= limit:
        return tuple(frames)
    own = max((index for index, frame in enumerate(frames[:-1]) if not frame.library), default=0)
    outer = limit // 3
    inner = limit - outer - 2
    kept = {*range(outer), own, own + 1, *range(len(frames) - inner, len(frames))}
    return tuple(frames[index] for index in sorted(kept))


def frames_of(walk: Iterable[tuple[FrameType, int]], folders: Iterable[str]) -> tuple[Frame, ...]:
    """The frames of a stack or traceback, outermost first as in `walk`. A very deep one is shortened."""
    return shortened([make_frame(f.f_code.co_filename, line, f.f_code.co_name, folders) for f, line in walk])
