"""A rank's stacks as text, without the frames of this harness, pytest and unittest."""

from __future__ import annotations

import os
import sysconfig
import threading
import traceback
from collections.abc import Iterable

from hangless.system._paths import PACKAGE_ROOT
from hangless.system._threads import frames_of_other_threads, is_ours

_HARNESS_PATHS = (
    os.path.join(PACKAGE_ROOT, "testing"),
    os.path.join(PACKAGE_ROOT, "system", "forks"),
    "/_pytest/",
    "/pluggy/",
    "/unittest/",
)
_LIBRARY_PATHS = (
    PACKAGE_ROOT + "/",
    "/site-packages/",
    "/dist-packages/",
    sysconfig.get_path("stdlib"),
    "<frozen ",
)


def is_harness_code(text: str) -> bool:
    """Whether this path, or line of a stack, belongs to this harness or to a test framework."""
    return any(part in text for part in _HARNESS_PATHS)


def _is_users(frame: traceback.FrameSummary) -> bool:
    return not any(part in frame.filename for part in _LIBRARY_PATHS)


def user_location(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost frame of the user's own code, or failing that of any code, on one line."""
    shown = [frame for frame in frames if not is_harness_code(frame.filename)]
    user_frames = list(filter(_is_users, shown))
    if not shown:
        return "no line of the test"
    frame = (user_frames or shown)[-1]
    return f"{os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}: {frame.line}"


def take_stacks() -> tuple[str, str]:
    """The main thread's location, and the stacks of all threads but those that run only hangless's code."""
    innermost_frames = frames_of_other_threads()
    location = ""
    parts = []
    for thread in threading.enumerate():
        if thread.ident not in innermost_frames:
            continue
        frames = [
            f
            for f in traceback.extract_stack(innermost_frames[thread.ident])
            if not is_harness_code(f.filename)
        ]
        if is_ours(thread) and not any(map(_is_users, frames)):  # It is running no callback.
            continue
        if thread is threading.main_thread():
            location = user_location(frames)
        else:
            parts.append(f"  Thread {thread.name}:\n")
        parts.extend(traceback.format_list(frames))
    return location, "".join(parts)
