"""Turns Python's frames into recorded ones, and tells the user's code from torch's, ours and Python's."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType

from hangless.record._snapshot import Frame
from hangless.system._paths import PACKAGE_ROOT

_COMMANDS = os.path.join(PACKAGE_ROOT, "cli", "")  # The demo and the benchmarks are users like any other.
# Compiled graphs, the wrapper of torch's deprecated functions, and the test runner.
_OTHER_LIBRARY_PATHS = ("/torchinductor_", "/typing_extensions.py", "/_pytest/", "/pluggy/")
_MAX_FRAMES = 48
"""The most frames kept of one stack, so that a runaway recursion does not make a huge note."""


def library_folders() -> tuple[str, ...]:
    """The folders whose code is not the user's. Torch's is among them only if torch is imported."""
    folders = [PACKAGE_ROOT, sysconfig.get_path("stdlib"), *getattr(sys.modules.get("torch"), "__path__", ())]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_library(file: str, folders: Iterable[str]) -> bool:
    """Whether this file's code is not the user's. `folders` are the rank's `library_folders`."""
    if file.startswith(("<frozen", "<eval_with_key>")) or any(part in file for part in _OTHER_LIBRARY_PATHS):
        return True
    if file.startswith(_COMMANDS):
        return False
    # Installed packages may lie inside the standard library's folder.
    relative_paths = (file[len(folder) :] for folder in folders if file.startswith(folder))
    return any(not path.startswith("site-packages/") for path in relative_paths)


def sanitize(text: str, limit: int = 1000) -> str:
    """Makes text from the user's program fit to store: it can be of any length, and hold lone surrogates."""
    shortened = text if len(text) <= limit else f"{text[: limit - 3]}..."
    return shortened.encode(errors="backslashreplace").decode()


def make_frame(file: str, line: int | None, function: str, folders: Iterable[str]) -> Frame:
    return Frame(sanitize(file, 300), line or 0, sanitize(function, 200), is_library(file, folders))


def frames_of(walk: Iterable[tuple[FrameType, int]], folders: Iterable[str]) -> tuple[Frame, ...]:
    """The frames of a stack or traceback, outermost first as in `walk`.

    Of a very deep stack, both ends are kept.
    """
    frames = list(walk)
    if len(frames) > _MAX_FRAMES:
        del frames[_MAX_FRAMES // 3 : -2 * _MAX_FRAMES // 3]
    return tuple(make_frame(f.f_code.co_filename, line, f.f_code.co_name, folders) for f, line in frames)
