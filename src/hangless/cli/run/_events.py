"""The events of `hangless run`: restarts, recoveries, and the verdicts that no monitor has published."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from hangless.cli._terminal import print_notice
from hangless.cli.run._speaker import Speaker
from hangless.record._event_claims import EventClaims
from hangless.record._event_settings import EventSettings
from hangless.record._events import Event, EventKind, followed_by, new_event
from hangless.record._run_folder import RunFolder
from hangless.record._verdict import Cause
from hangless.system._threads import start_thread
from hangless.telemetry._publisher import own_publisher
from hangless.telemetry._under_way import await_events

# On several hosts, a verdict that the monitors are just making gets this long to be heard of here.
_MONITORS_LEAD = 0.5
# A launcher that does not know the culprits' hosts gives one that does this long to speak first.
_INFORMED_LEAD = 0.5
# After this, `close` leaves the thread behind. It is enough for a verdict and a restart with a lost store.
_JOIN_TIMEOUT = 8.0


class FailedAttempt(NamedTuple):
    """What decides whether the launcher publishes the verdict on an attempt."""

    event: Event
    is_published: bool
    """A monitor is known to have done it."""
    claims: EventClaims | None
    """None if no rank of this host has joined a job."""
    outlived: set[str]
    """The keys of earlier verdicts, which the job had got over."""
    ends_on_all_hosts: bool
    """The other hosts' ranks are ended too, so none will come to wait for the culprit."""


class LauncherEvents:
    """Publishes on a thread, since the choice among the launchers must not hold up a restart."""

    def __init__(self) -> None:
        self.publisher = own_publisher(print_notice)
        self.has_asked_store = False
        self._speaker: Speaker | None = None
        self._settings = self.publisher.settings
        self._failure: Event | None = None
        """That of the last attempt, until the next has begun."""
        self._ledger_folders: set[str | None] = set()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._own_restart: tuple[Event, EventSettings] | None = None
        """The last restart, if this launcher has published it. Only the thread uses this."""

    def on_start(self, speaker: Speaker, restart: str) -> None:
        """Begins an attempt. `restart` describes it, unless it is this launcher's first."""
        self._speaker = speaker
        failure, self._failure = self._failure, None
        if restart:
            event = followed_by(failure, EventKind.RESTART, restart) if failure else None
            event = event or new_event(EventKind.RESTART, restart)
            self._submit(partial(self._publish_restart, speaker, event, self._settings))

    def on_caught_up(self, text: str) -> None:
        """The job is back at the step where it had failed."""
        self._submit(partial(self._publish_recovery, text))

    def on_end(self, folder: RunFolder) -> None:
        """Ends an attempt, whether or not it has failed."""
        arrivals = folder.arrivals()
        self._ledger_folders.update(arrival.ledger_folder for arrival in arrivals)
        launched = [arrival.events for arrival in arrivals if not arrival.role]
        self._settings = launched[-1] if launched else replace(self._settings, job="", ledger_folder=None)

    def on_failure(self, failure: FailedAttempt) -> None:
        """Follows `on_end`."""
        self._failure = failure.event
        if self._speaker:
            self._submit(partial(self._publish_verdict, self._speaker, failure, self._settings))

    def close(self) -> None:
        """Waits for the events and hooks that are under way on this host, for a bounded time."""
        if self._speaker:
            self._tasks.put(self._speaker.await_others)
        self._tasks.put(None)
        if self._thread:
            self._thread.join(_JOIN_TIMEOUT)
        await_events(self._ledger_folders)
        self.publisher.close()

    def _submit(self, task: Callable[[], None]) -> None:
        self.has_asked_store |= self._speaker is not None and self._speaker.has_other_hosts
        self._tasks.put(task)
        self._thread = self._thread or start_thread("background", self._run)

    # On the thread

    def _run(self) -> None:
        while task := self._tasks.get():
            task()

    def _publish_verdict(self, speaker: Speaker, failure: FailedAttempt, settings: EventSettings) -> None:
        event, is_published, claims = failure.event, failure.is_published, failure.claims
        if speaker.has_other_hosts and not is_published:
            time.sleep((_MONITORS_LEAD if claims else 0.0) + _delay_for(event))
            is_published = claims is not None and not claims.published() <= failure.outlived
            if claims and not (is_published or failure.ends_on_all_hosts or claims.has_job_ended()):
                # Ranks of other hosts run on. The monitors will have the verdict once one of them waits.
                self.publisher.publish(replace(event, kind=EventKind.WARNING), settings)
                return
        # The first launcher also asks for a published verdict, since another may not have heard of it.
        if is_published and not speaker.is_on_first_host:
            return
        is_about_store = event.cause is Cause.UNREACHABLE
        is_first = speaker.claim("verdict", is_about_store=is_about_store, is_asked_by_all=not is_published)
        if is_first and not is_published and (claims is None or claims.claim_for_launcher(failure.outlived)):
            self.publisher.publish(event, settings)

    def _publish_restart(self, speaker: Speaker, event: Event, settings: EventSettings) -> None:
        if speaker.has_other_hosts:
            time.sleep(_delay_for(event))
        self._own_restart = (event, settings) if speaker.claim("restart") else None
        if self._own_restart:
            self.publisher.publish(event, settings)

    def _publish_recovery(self, text: str) -> None:
        if self._own_restart:
            restart, settings = self._own_restart
            self.publisher.publish(followed_by(restart, EventKind.RECOVERY, text), settings)


def _delay_for(event: Event) -> float:
    """How long to wait for a launcher that knows more of the fault."""
    known = (event.cause, event.hosts or not event.culprits, event.points_to)
    return _INFORMED_LEAD * sum(not each for each in known) / len(known)
