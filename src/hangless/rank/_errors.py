"""The exceptions that hangless raises, and how it describes the user's own."""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import Any

from torch.distributed import DistBackendError

from hangless.record._frames import frames_of, sanitize
from hangless.record._snapshot import Failure
from hangless.record._verdict import Verdict


class CollectiveError(DistBackendError):
    """A group has failed. Every rank that waits for it gets the same `verdict`."""

    __module__ = "hangless"  # Pickles and tracebacks name it by its public path.

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.verdict,), vars(self)


class ArgumentError(ValueError, RuntimeError):
    """A call or setting was refused. Nothing was sent, and the group is unharmed.

    It has both bases because torch's own backends raise either, depending on the version.
    """


def describe(error: BaseException, libraries: Iterable[str]) -> Failure:
    """An exception of the user's program, as the ledger stores it."""
    try:
        text = str(error)
    except Exception:
        text = "<its text could not be read>"
    frames = frames_of(traceback.walk_tb(error.__traceback__), libraries)
    return Failure(type(error).__qualname__, sanitize(text, 2000), frames, verdict_behind(error))


def verdict_behind(error: BaseException | None) -> Verdict | None:
    """The verdict of the CollectiveError that is this exception, or that led to it."""
    seen = set()  # A program can make the chain of causes a loop.
    while error is not None and id(error) not in seen:
        if isinstance(error, CollectiveError):
            return error.verdict
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
