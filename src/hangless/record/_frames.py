"""Tells the user's code from torch's, ours and Python's own."""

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


def library_folders() -> tuple[str, ...]:
    folders = [PACKAGE_ROOT, sysconfig.get_path("stdlib"), *getattr(sys.modules.get("torch"), "__path__", ())]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_library(file: str, folders: Iterable[str]) -> bool:
    if file.startswith(("<frozen", "<eval_with_key>")) or any(part in file for part in _OTHER_LIBRARY_PATHS):
        return True
    # Installed packages may lie inside the standard library's folder.
    inside = (file[len(folder) :] for folder in folders if file.startswith(folder))
    return not file.startswith(_COMMANDS) and any(not rest.startswith("site-packages/") for rest in inside)


def sanitize(text: str, limit: int = 1000) -> str:
    """Text from the user's program can be of any length, and can hold lone surrogates."""
    shortened = text if len(text) <= limit else f"{text[: limit - 3]}..."
    return shortened.encode(errors="backslashreplace").decode()


def make_frame(file: str, line: int | None, function: str, folders: Iterable[str]) -> Frame:
    return Frame(sanitize(file, 300), line or 0, sanitize(function, 200), is_library(file, folders))


def frames_of(walk: Iterable[tuple[FrameType, int]], folders: Iterable[str]) -> tuple[Frame, ...]:
    """`walk` runs from the outermost frame. Of a very deep stack, both ends are kept."""
    frames = list(walk)
    if len(frames) > _MAX_FRAMES:
        del frames[_MAX_FRAMES // 3 : -2 * _MAX_FRAMES // 3]
    return tuple(make_frame(f.f_code.co_filename, line, f.f_code.co_name, folders) for f, line in frames)
