"""Where hangless's own files are, for code that looks at stack frames."""

from __future__ import annotations

import os

PACKAGE_ROOT = os.path.dirname(os.path.dirname(__file__))
"""The folder of the `hangless` package."""

# A thread that waits for a call is in native code, so its innermost Python frame is the one that
# entered the wait. These are the places that do.
_WAITING_PATHS = tuple(
    os.path.join(PACKAGE_ROOT, path)
    for path in ("engines/", "group/", "rank/", "watch/", "c10d/_collectives.py", "c10d/_runner.py")
)


def is_our_file(file: str) -> bool:
    return file.startswith(os.path.join(PACKAGE_ROOT, ""))


def is_waiting_code(file: str) -> bool:
    """Whether a thread whose innermost Python frame is in this file counts as waiting for a call of ours."""
    return file.startswith(_WAITING_PATHS)
