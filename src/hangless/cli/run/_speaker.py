"""Chooses the one launcher of a job that publishes an event which each of them could publish."""

from __future__ import annotations

import time

from hangless.compat._rendezvous import Placement, Rendezvous
from hangless.compat._world import own_connection
from hangless.recovery.keeper._hosts import Sleep
from hangless.system._background import run_for

# After this, a request is given up.
_STORE_TIMEOUT = 2.0
# A host that is up refuses a connection within this time.
_REFUSAL_TIMEOUT = 0.5
# The launcher with the store stays this long after its own request, unless all others have made theirs.
_OTHERS_TIMEOUT = 1.0
_CHECK_INTERVAL = 0.02


class Speaker:
    """One launcher's part in that choice, for one attempt. One thread makes all calls."""

    def __init__(self, placement: Placement, attempt: str, rendezvous: Rendezvous) -> None:
        """`attempt` is the same on all hosts."""
        self.has_other_hosts = placement.host_count > 1
        self.is_on_first_host = placement.host_index == 0
        self._placement = placement
        self._prefix = f"hangless/events/{attempt}"
        self._rendezvous = rendezvous
        self._awaited_request: tuple[str, float] | None = None
        """The last key that other launchers have yet to ask for, and when this launcher had its answer."""

    def claim(self, subject: str, *, is_about_store: bool = False, is_asked_by_all: bool = True) -> bool:
        """Whether this launcher is the first to ask for the subject. It returns in bounded time.

        If the store has ended, its launcher is taken to have published the event, unless `is_about_store`.
        With `is_asked_by_all`, `await_others` waits for the other launchers to ask too.
        """
        if not self.has_other_hosts:
            return True
        key = f"{self._prefix}/{subject}"
        request = run_for(_STORE_TIMEOUT, lambda sleep: self._add(key, sleep))
        error = request.error
        if request.result is None and error is None:
            # If the store ends just after the probe, torch tries again and raises nothing.
            error = run_for(_REFUSAL_TIMEOUT, lambda _: self._rendezvous.probe_store()).error
        if (count := request.result) is not None:  # The answer may have come during that second probe.
            if is_asked_by_all:
                have_all_asked = count >= self._placement.host_count
                self._awaited_request = None if have_all_asked else (key, time.monotonic())
            return count == 1
        has_ended = isinstance(error, ConnectionError | RuntimeError)
        # Without the store, the first two launchers each publish, since the first may be the lost one.
        return (is_about_store or not has_ended) and self._placement.host_index <= 1

    def await_others(self) -> None:
        """Keeps the store for a moment, since torch prints a stack if it ends during another's request."""
        if self._awaited_request:
            key, answered_at = self._awaited_request
            if (time_left := answered_at + _OTHERS_TIMEOUT - time.monotonic()) > 0:
                run_for(time_left, lambda sleep: self._await_all_requests(key, sleep))

    def _add(self, key: str, sleep: Sleep) -> int:
        self._rendezvous.probe_store()  # Torch would print a stack, and try again for minutes.
        store = own_connection(self._placement.store)
        sleep(0)  # A request that has been given up must not come first, or nobody might publish.
        return int(store.add(key, 1))

    def _await_all_requests(self, key: str, sleep: Sleep) -> None:
        # Checked on this thread, since `has_store` may block on a name lookup.
        if not self._rendezvous.has_store:
            return
        self._rendezvous.probe_store()
        store = own_connection(self._placement.store)
        while store.add(key, 0) < self._placement.host_count:
            sleep(_CHECK_INTERVAL)
