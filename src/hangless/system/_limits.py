"""Says which limit of the process stood in the way of a file, a mapping or a thread."""

from __future__ import annotations

import contextlib
import errno
import resource
from collections.abc import Iterator

# What glibc gives a thread's stack if `ulimit -s` is unlimited.
_FALLBACK_STACK_BYTES = 2 * 2**20


@contextlib.contextmanager
def naming_limits(what: str, size: int) -> Iterator[None]:
    """For a block that reserves and maps `size` bytes of a file, and may start a native thread.

    If it fails on a limit, the OSError names `what`, the limit and the size needed. It keeps its errno.
    """
    try:
        yield
    except OSError as error:
        if error.errno == errno.EFBIG and (limit := _limit(resource.RLIMIT_FSIZE)) is not None:
            text = (
                f"{what} needs a file of {_kib(size)}, but the limit on a file's size is {_kib(limit)}. "
                "Raise it with `ulimit -f`."
            )
        elif error.errno == errno.ENOMEM:
            text = f"{what} needs {_kib(size)} of memory. {_advice_on_memory(size)}"
        elif error.errno == errno.EAGAIN:
            text = no_thread(f"the thread for {what}", size)
        else:
            raise
        raise OSError(error.errno, f"hangless: {text}") from None


def no_thread(what: str, more_bytes: int = 0) -> str:
    """Says why a thread could not start. `more_bytes` were needed beside its stack.

    The kernel gives the same error for too little memory as for too many threads, so both may be named.
    """
    stack = _limit(resource.RLIMIT_STACK) or _FALLBACK_STACK_BYTES
    text = f"{what} could not start. Its stack needs {_kib(stack)} of memory (`ulimit -s`)."
    if _limit(resource.RLIMIT_AS) is not None:
        text += f" {_advice_on_memory(stack + more_bytes)}"
    threads = _limit(resource.RLIMIT_NPROC) or "unlimited"
    return f"{text} Check also the limits on threads: `ulimit -u`, now {threads}, and the cgroup's pids.max."


def _advice_on_memory(size: int) -> str:
    limit = _limit(resource.RLIMIT_AS)
    if limit is None:
        return "The system has none to give. Free some, or raise the container's limit."
    with open("/proc/self/statm", "rb", buffering=0) as file:
        used = int(file.read(64).split()[0]) * resource.getpagesize()
    return (
        f"The limit on virtual memory is {_kib(limit)}, and this step needs {_kib(used + size)} in all. "
        "Raise it well above that with `ulimit -v`."
    )


def _limit(which: int) -> int | None:
    """The limit in force; None if there is none."""
    soft, _ = resource.getrlimit(which)
    return None if soft == resource.RLIM_INFINITY else soft


def _kib(size: int) -> str:
    """In the unit of bash's `ulimit`, rounded up."""
    return f"{-(-size // 1024)} KiB"
