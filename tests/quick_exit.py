"""Lets a rank skip the interpreter's teardown, which with torch loaded costs more than most scenarios do.

The rank still ends as a script does, up to and including its last `atexit` handler: `sys.excepthook` runs,
threads are joined, hangless closes its groups, output is flushed and the exit status is the true one. Left
out is what comes after that: Python's clearing of modules, and the destructors of torch's libraries.
A test that could hang or crash there is marked `full_exit`, and its ranks do not use this.
"""

import atexit
import contextlib
import ctypes
import os
import sys


class _ExitWhenReleased:
    """Ends the process when the last reference to it goes, which `atexit` holds.

    Handlers run newest first, so a handler of ours would run before the one that hangless has registered in
    the fork server. But `atexit` releases the handlers' arguments only after it has run them all.
    """

    def __init__(self):
        self.status = 0
        self._pid = os.getpid()

    def __del__(self):
        if os.getpid() != self._pid:  # `multiprocessing` may clear the handlers in a child that goes on.
            return
        uncaught = getattr(sys, "last_value", None)
        if isinstance(uncaught, KeyboardInterrupt):  # Python then ends by SIGINT, after its teardown.
            return
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
        os._exit(self.status if uncaught is None else 1)


def _status_of(request):
    """The exit status that Python gives for this SystemExit."""
    if request.code is None:
        return 0
    return request.code if isinstance(request.code, int) else 1


@contextlib.contextmanager
def quick_exit():
    """Wraps all of a rank's program."""
    ending = _ExitWhenReleased()
    try:
        yield
    except SystemExit as request:
        ending.status = _status_of(request)
        raise
    finally:
        atexit.register(id, ending)
        del ending  # A traceback may keep this frame alive.
