"""How the keepers of one attempt agree, through the job's store."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from hangless.compat._world import Store
from hangless.system._json import from_json, to_json

_T = TypeVar("_T")
Sleep: TypeAlias = Callable[[float], None]
"""Sleeps, or raises if the wait is to be given up."""

# A keeper that waits for the others checks at growing intervals between these.
_MIN_CHECK_INTERVAL = 0.001
MAX_CHECK_INTERVAL = 0.05
PREFIX = "hangless/recovery"


class Hosts:
    """One keeper's end of the exchange. If the store is lost, a method may raise, or block for good.

    No request waits inside the store, since that would hold up the other users of the same connection.
    """

    def __init__(self, store: Store | None, index: int, count: int) -> None:
        """A job with one keeper needs no store."""
        self.index = index
        self.count = count
        self.prefix: str | None = None
        """Begins the keys of this attempt, once `join` has found which that is."""
        self._store: Any = store
        self._exchanges = 0

    def join(self) -> None:
        """Finds the attempt that is being started, since hosts count restarts differently.

        It is the first that has not ended, and that no launcher with this index has been in.
        """
        for attempt in itertools.count() if self.count > 1 else ():
            prefix = f"{PREFIX}/{attempt}"
            if self._store.check([ended_key(prefix)]):
                continue
            if self._store.add(f"{prefix}/host {self.index}", 1) == 1:
                self.prefix = prefix
                return
            # This launcher replaces one that is lost, and the others may not know that yet.
            self._store.set(replaced_key(prefix), str(self.index))
            self._store.add(ended_key(prefix), 1)

    def reduce(self, value: _T, kind: Any, merge: Callable[[list[_T]], _T], sleep: Sleep) -> _T:
        """Gives every keeper the `merge` of all keepers' values, which have the type `kind`.

        The last to arrive does the merge, so the load on the store grows only linearly with the job.
        """
        if self.count == 1:
            return merge([value])
        self._exchanges += 1
        key = f"{self.prefix}/{self._exchanges}"
        self._store.set(f"{key}/{self.index}", to_json(value))
        if self._store.add(f"{key}/arrived", 1) == self.count:
            keys = [f"{key}/{index}" for index in range(self.count)]
            merged = merge([from_json(entry, kind) for entry in self._store.multi_get(keys)])
            self._store.set(key, to_json(merged))
            # All have read the result before this one, or they would not have arrived.
            for old in (*keys, f"{key}/arrived", f"{self.prefix}/{self._exchanges - 1}"):
                self._store.delete_key(old)
            return merged
        began_at = time.monotonic()
        while not self._store.check([key]):
            waited = time.monotonic() - began_at
            sleep(min(max(waited / 4, _MIN_CHECK_INTERVAL), MAX_CHECK_INTERVAL))
        result: _T = from_json(self._store.get(key), kind)
        return result

    def gather(self, value: _T, kind: Any, sleep: Sleep) -> list[_T]:
        """Gives every keeper all values, in the order of the keepers."""
        return self.reduce([value], list[kind], lambda lists: [each for (each,) in lists], sleep)


def limited(sleep: Sleep, timeout: float) -> Sleep:
    """The same, but it raises TimeoutError once `timeout` has passed from now."""
    deadline = time.monotonic() + timeout

    def sleep_until_deadline(seconds: float) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all hosts have come within {timeout:g} s")
        sleep(seconds)

    return sleep_until_deadline


def ended_key(prefix: str) -> str:
    """The key that says that an attempt has been given up, on any host."""
    return f"{prefix}/ended"


def replaced_key(prefix: str) -> str:
    """The key with the index of a launcher that has been replaced by another during the attempt."""
    return f"{prefix}/replaced"
