"""The exceptions that hangless raises, and how it describes the user's own."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace
from torch.distributed import DistBackendError

from hangless.rank import _launcher
from hangless.rank._printed_tracebacks import process_named_in, split_off_tracebacks
from hangless.record._frames import frames_of, make_frame, sanitize
from hangless.record._snapshot import Departure, Failure, Site
from hangless.record._verdict import Verdict
from hangless.system._background import BackgroundTask

_T = TypeVar("_T")

# These bound the size of a stored exception.
_MAX_TEXT = 2000
_MAX_CHAIN = 3
_MAX_PRINTED_FRAMES = 48
# A library that catches its own exception within this many frames, as with `queue.Empty`, expects it.
_CONTROL_FLOW_DEPTH = 2
# After this, an exception in flight is described by its arguments. The watchdog must not wait for longer.
_TEXT_TIMEOUT = 0.1

_last_reading: BackgroundTask[str] | None = None
"""The latest reading of an exception's text. While it is blocked, no other begins, or they would pile up."""


class CollectiveError(DistBackendError):
    """A group has failed. Every rank that waits for it gets the same `verdict`."""

    __module__ = "hangless"  # Pickles and tracebacks name it by its public path.

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict
        _launcher.note_error()  # So that `hangless run` leaves this rank time to handle it.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.verdict,), vars(self)


class ArgumentError(ValueError, RuntimeError):
    """A call or setting was refused. Nothing was sent, and the group is unharmed.

    It has both bases because torch's own backends raise either, depending on the version.
    """


class UnseenExit(SystemExit):
    """Stands for a `SystemExit` that is ending the process, but whose status could not be seen."""


def describe(
    error: BaseException, libraries: Collection[str], read_text: Callable[[BaseException], str] = str
) -> Failure:
    """An exception of the user's program, and those that led to it, as the ledger stores them."""
    links = list(_chain(error, _printed_before))
    failure, *earlier = (
        each for link in _both_ends(links) for each in _failures_in(link, libraries, read_text)
    )
    # A process pool's stand-in for a remote traceback has nothing to tell but that traceback.
    earlier = [each for each in earlier if each.frames or each.text]
    return replace(failure, verdict=verdict_behind(error), earlier=tuple(_both_ends(earlier)))


def _both_ends(chain: list[_T]) -> list[_T]:
    """The nearest links of a long chain, and its first cause."""
    return chain if len(chain) <= _MAX_CHAIN else [*chain[: _MAX_CHAIN - 1], chain[-1]]


def _failures_in(
    error: BaseException, libraries: Collection[str], read_text: Callable[[BaseException], str]
) -> Iterator[Failure]:
    """This exception alone, then those that another process has printed into its text."""
    try:
        text = "\n".join([read_text(error), *getattr(error, "__notes__", ())])
    except Exception:
        text = "<its text could not be read>"
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        text = f"exit status {exit_status(error)}"
    preface, printed = split_off_tracebacks(text)
    frames = frames_of(traceback.walk_tb(error.__traceback__), libraries)
    yield Failure(type(error).__qualname__, shortened(preface), frames)
    process = sanitize(process_named_in(preface), 100)
    for each in printed:
        frames = tuple(make_frame(*frame, libraries) for frame in each.frames[-_MAX_PRINTED_FRAMES:])
        yield Failure(sanitize(each.type, 100), shortened(each.text), frames, process=process)


def shortened(text: str) -> str:
    """Keeps both ends of a long text, since many exceptions say what matters last."""
    if len(text) > _MAX_TEXT:
        half = _MAX_TEXT // 2 - 3
        text = f"{text[:half]}\n...\n{text[-half:]}"
    return sanitize(text, _MAX_TEXT)


def exit_status(request: SystemExit) -> int:
    """The status with which Python ends the process for this exception."""
    if request.code is None:
        return 0
    return request.code & 0xFF if isinstance(request.code, int) else 1


def unwinding_error() -> BaseException | None:
    """The exception that this thread is handling, unless that is only a clean exit."""
    error = sys.exc_info()[1]
    is_clean_exit = isinstance(error, SystemExit) and not error.code
    return None if is_clean_exit or isinstance(error, GeneratorExit) else error


def departure_with(
    how: str, site: Site | None, error: BaseException | None, libraries: Collection[str]
) -> Departure:
    """The departure of a rank that is leaving now, while `error` unwinds its stack or ends its process."""
    departure = Departure(time.monotonic(), how, site)
    if isinstance(error, UnseenExit):
        return replace(departure, status_follows=True)
    if isinstance(error, SystemExit):
        return replace(departure, status=exit_status(error))
    return replace(departure, failure=describe(error, libraries)) if error else departure


def handled_errors() -> dict[int, BaseException]:
    """By each thread's ident, the exception whose `except`, `finally` or `__exit__` code it is running."""
    handled = sys._current_exceptions().items()
    # Each is a tuple before Python 3.12.
    errors = ((ident, each[1] if isinstance(each, tuple) else each) for ident, each in handled)
    return {ident: error for ident, error in errors if error is not None}


def in_flight(libraries: Collection[str]) -> dict[int, Failure]:
    """For each thread that runs an `except`, `finally` or `__exit__` for an exception, that exception.

    The keys are the threads' idents. Any thread may call this.
    """
    found = {}
    for ident, error in handled_errors().items():
        if isinstance(error, GeneratorExit) or verdict_behind(error):
            continue
        frames = frames_of(traceback.walk_tb(error.__traceback__), libraries)
        is_control_flow = len(frames) <= _CONTROL_FLOW_DEPTH and all(frame.library for frame in frames)
        if not is_control_flow:
            found[ident] = describe(error, libraries, _text_without_blocking)
    return found


def _text_without_blocking(error: BaseException) -> str:
    """`str(error)` may run the user's code or print a tensor, and so wait for a lock or a stuck GPU."""
    global _last_reading
    if _last_reading is None or not _last_reading.is_running:
        reading = _last_reading = BackgroundTask(lambda sleep: str(error))
        reading.wait(_TEXT_TIMEOUT)
        reading.error = None  # Its traceback would keep the exception, and so the program's frames, alive.
        if reading.result is not None:
            return reading.result
    return ", ".join(argument for argument in error.args if isinstance(argument, str))


def _chain(
    error: BaseException | None, step: Callable[[BaseException], BaseException | None]
) -> Iterator[BaseException]:
    """The exception, then those to which `step` leads from it."""
    seen = set()  # A program can make the chain of causes a loop.
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = step(error)


def _printed_before(error: BaseException) -> BaseException | None:
    """The exception that Python prints before this one, or the first of an exception group."""
    if sys.version_info >= (3, 11) and isinstance(error, BaseExceptionGroup):  # noqa: F821
        return error.exceptions[0]
    return error.__cause__ if error.__suppress_context__ else error.__context__


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, then those that led to it, even if the program has hidden them."""
    return _chain(error, lambda link: link.__cause__ or link.__context__)


def verdict_behind(error: BaseException | None) -> Verdict | None:
    """The verdict of the CollectiveError that is this exception, or that led to it."""
    return next((link.verdict for link in causes_of(error) if isinstance(link, CollectiveError)), None)
