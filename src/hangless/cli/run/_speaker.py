"""Chooses the one launcher of a job that publishes an event which each of them could publish."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from hangless.compat._rendezvous import Placement
from hangless.compat._world import own_connection
from hangless.system._background import BackgroundTask

# After this, the store's host counts as lost.
_STORE_TIMEOUT = 2.0


class Speaker:
    """One launcher's part in that choice, for one attempt."""

    def __init__(self, placement: Placement, attempt: str, probe_store: Callable[[], None]) -> None:
        """`attempt` is the same on all hosts. `probe_store` raises OSError if the store cannot be reached."""
        self.has_other_hosts = placement.host_count > 1
        self.is_on_first_host = placement.host_index == 0
        self._placement = placement
        self._prefix = f"hangless/events/{attempt}"
        self._probe_store = probe_store

    def claim(self, subject: str, *, is_about_store: bool = False) -> bool:
        """Whether this launcher is the first to ask for the subject. It returns in bounded time.

        If the store has ended with its launcher, that one has published the event, unless `is_about_store`.
        """
        if not self.has_other_hosts:
            return True
        with contextlib.closing(BackgroundTask(lambda _: self._ask(subject))) as task:
            task.pause(_STORE_TIMEOUT)
        if task.result is not None:
            return task.result
        has_ended = isinstance(task.error, ConnectionError | RuntimeError)
        # Without the store, the first two launchers each publish, since the first may be the lost one.
        return (is_about_store or not has_ended) and self._placement.host_index <= 1

    def _ask(self, subject: str) -> bool:
        self._probe_store()  # Torch would print a stack, and try again for minutes.
        return bool(own_connection(self._placement.store).add(f"{self._prefix}/{subject}", 1) == 1)
