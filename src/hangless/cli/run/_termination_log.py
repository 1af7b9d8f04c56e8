"""The container's termination log: a file whose text Kubernetes shows in the status of a pod that ended."""

from __future__ import annotations

import contextlib
import os

from hangless.diagnosis._text import clean

_PATH = "/dev/termination-log"
# Of a longer file, the kubelet keeps the end, and so would drop the verdict's first line.
_MAX_BYTES = 4096
# For all that follows the first notice.
_MAX_LATER_BYTES = 1024
_CUT_MARK = b"...\n"


def write_termination_log(*notices: str) -> None:
    """Replace the log's text with those of the notices that are not empty. This never raises.

    The file is not created: only one that the kubelet has mounted is ever read.
    """
    first, *later = [_encode(notice) for notice in notices if notice] or [b""]
    end = _cut(b"".join(later), _MAX_LATER_BYTES)
    if first:
        with contextlib.suppress(OSError):
            # O_NONBLOCK, since opening a pipe that nobody reads would wait for ever.
            fd = os.open(_PATH, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
            with open(fd, "wb", buffering=0) as log:
                log.write(_cut(first, _MAX_BYTES - len(end)) + end)


def is_termination_log_empty() -> bool:
    try:
        return os.path.getsize(_PATH) == 0
    except OSError:
        return True


def _encode(notice: str) -> bytes:
    """The notice as it is printed. Control characters are spelt out, since kubectl passes them on."""
    lines = f"hangless: {notice}".rstrip().split("\n")
    return "".join(f"{clean(line, _MAX_BYTES)}\n" for line in lines).encode()


def _cut(text: bytes, limit: int) -> bytes:
    """The beginning of the text, in whole characters."""
    if len(text) <= limit:
        return text
    return text[: limit - len(_CUT_MARK)].decode(errors="ignore").encode() + _CUT_MARK
