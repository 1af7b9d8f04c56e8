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

    __module__ = "hangless"

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.verdict,), vars(self)


class ArgumentError(ValueError, RuntimeError):
    """Nothing was sent and the group is unharmed. Torch's own backends raise either base, by version."""


def describe(error: BaseException, libraries: Iterable[str]) -> Failure:
    try:
        text = str(error)
    except Exception:
        text = "<its text could not be read>"
    frames = frames_of(traceback.walk_tb(error.__traceback__), libraries)
    return Failure(type(error).__qualname__, sanitize(text, 2000), frames, verdict_behind(error))


def verdict_behind(error: BaseException | None) -> Verdict | None:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, CollectiveError):
            return error.verdict
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
