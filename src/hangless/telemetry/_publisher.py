"""Publishes events: each goes to this host's file, and a verdict also to the `on_verdict` command."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from hangless._options import Options, resolve
from hangless.record._event_settings import EventSettings
from hangless.record._events import Event, EventKind, encode_event, new_event
from hangless.record._folders import chosen_root
from hangless.record._verdict import Area
from hangless.system._threads import start_thread
from hangless.telemetry import _under_way
from hangless.telemetry._files import append_event
from hangless.telemetry._hook import HookError, run_hook
from hangless.telemetry._origin import event_settings, scheduler_job

# `publish` waits this long for the line to be written. A disk that hangs holds its caller up no longer.
_WRITE_TIMEOUT = 0.2


class Publisher:
    """Publishes one process's events, each on a thread of its own. Any thread may use it."""

    def __init__(self, settings: EventSettings, warn: Callable[[str], None]) -> None:
        """`warn` shows a warning to the user. Any thread may call it."""
        self.settings = settings
        self._warn = warn
        # Each thread, with the flag that it sets once its line is written.
        self._threads: dict[threading.Thread, threading.Event] = {}
        self._first_troubles: dict[str, object] = {}
        self._running_hooks: set[object] = set()

    @property
    def is_running_hook(self) -> bool:
        """True from before a command is started until it has been reaped."""
        return bool(self._running_hooks)

    def publish(self, event: Event, settings: EventSettings | None = None) -> None:
        """Adds where the event comes from, and publishes it. `settings` replaces this publisher's own."""
        settings = settings or self.settings
        if not (settings.root or settings.hook):
            return
        scheduler, job_id = scheduler_job()
        event = replace(
            event, job=settings.job, written_on=settings.host, scheduler=scheduler, scheduler_job_id=job_id
        )
        is_disk_stuck = not all(is_written.is_set() for is_written in list(self._threads.values()))
        is_written = threading.Event()
        with contextlib.suppress(RuntimeError):  # No thread can be started.
            self._threads[start_thread("event", self._write, event, settings, is_written)] = is_written
            if not is_disk_stuck:
                is_written.wait(_WRITE_TIMEOUT)
        if event.kind is EventKind.VERDICT and settings.hook:
            self._start_hook(event, settings)
        for thread in list(self._threads):
            if not thread.is_alive():
                self._threads.pop(thread, None)

    def record_warning(self, text: str, points_to: Area | None = None) -> None:
        """Publishes a warning that names no rank. The caller shows it to the user."""
        self.publish(new_event(EventKind.WARNING, text, points_to=points_to))

    def close(self) -> None:
        """Waits for the events that are under way, for a bounded time."""
        deadline = time.monotonic() + _under_way.TIMEOUT
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0.0))

    def _start_hook(self, event: Event, settings: EventSettings) -> None:
        # Locked here and not on the thread: a rank that has the verdict must find the hook under way.
        lock = contextlib.ExitStack()
        lock.enter_context(_under_way.under_way(settings.ledger_folder))
        self._running_hooks.add(lock)
        lock.callback(self._running_hooks.discard, lock)
        needs_no_disk = threading.Event()
        needs_no_disk.set()
        try:
            self._threads[start_thread("event", self._run_hook, event, settings, lock)] = needs_no_disk
        except RuntimeError:
            lock.close()

    def _write(self, event: Event, settings: EventSettings, is_written: threading.Event) -> None:
        try:
            if settings.root:
                append_event(Path(settings.root), event)
        except OSError as error:
            if self._is_first("disk"):
                self._warn(
                    f"an event could not be written: {str(error)!r}. "
                    "Set HANGLESS_DIR to a folder with room that this user can write to."
                )
        finally:
            is_written.set()

    def _run_hook(self, event: Event, settings: EventSettings, lock: contextlib.ExitStack) -> None:
        assert settings.hook
        with lock:
            try:
                run_hook(settings, encode_event(event))
            except HookError as error:
                if self._is_first("hook"):
                    # Without its arguments, which may hold a secret.
                    text = f"the on_verdict command {os.path.basename(settings.hook[0])!r} {error}"
                    self._warn(f"{text}. The verdict is not affected.")
                    self.publish(new_event(EventKind.WARNING, text, points_to=Area.SETUP), settings)

    def _is_first(self, trouble: str) -> bool:
        """Whether this trouble is yet to be warned of. It needs no lock, since `setdefault` is atomic."""
        token = object()
        return self._first_troubles.setdefault(trouble, token) is token


def own_publisher(warn: Callable[[str], None]) -> Publisher:
    """A publisher for what belongs to no job of ranks. It goes by the variables alone."""
    settings = resolve(Options(), warn=False)
    return Publisher(event_settings(settings, chosen_root(settings.dir)), warn)
