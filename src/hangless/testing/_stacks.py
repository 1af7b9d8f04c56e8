"""A rank's stacks as text, without the frames of the test machinery."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable

from hangless.system._paths import PACKAGE_ROOT

_MACHINERY = (os.path.join(PACKAGE_ROOT, "testing"), "/_pytest/", "/pluggy/", "/unittest/")
_LIBRARIES = (
    PACKAGE_ROOT + "/",
    "/site-packages/",
    "/dist-packages/",
    sysconfig.get_path("stdlib"),
    "<frozen ",
)


def is_machinery(text: str) -> bool:
    return any(part in text for part in _MACHINERY)


def users_place(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost frame of the user's own code, or failing that of any code, on one line."""
    shown = [frame for frame in frames if not is_machinery(frame.filename)]
    own = [frame for frame in shown if not any(part in frame.filename for part in _LIBRARIES)]
    if not shown:
        return "no line of the test"
    frame = (own or shown)[-1]
    return f"{os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}: {frame.line}"


def take_stacks() -> tuple[str, str]:
    """The main thread's place, and the stacks of all threads but this package's."""
    tops = sys._current_frames()
    place, parts = "", []
    for thread in threading.enumerate():
        if thread.ident not in tops or thread.name.startswith("hangless"):
            continue
        frames = [f for f in traceback.extract_stack(tops[thread.ident]) if not is_machinery(f.filename)]
        if thread is threading.main_thread():
            place = users_place(frames)
        else:
            parts.append(f"  Thread {thread.name}:\n")
        parts.extend(traceback.format_list(frames))
    return place, "".join(parts)
