"""One rank's part in a job, from its first group to its end."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hangless._options import Settings
from hangless.monitor._protocol import JobInfo, Peer
from hangless.rank import _launcher
from hangless.rank._context import RankContext
from hangless.rank._registry import GroupRegistry
from hangless.rank._storage import open_storage
from hangless.rank._supervised import SupervisedGroup
from hangless.rank._watchdog import Watchdog
from hangless.rank.process import _hooks
from hangless.record import _folders as folders
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._frames import library_folders, sanitize
from hangless.record._snapshot import SHRINKING, Departure, Grace, Link, Signal
from hangless.system._procfs import status_of
from hangless.telemetry._origin import event_settings, host_name, scheduler_job

# After this, closing the job leaves the watchdog's thread behind. It is ample for one round.
_JOIN_TIMEOUT = 3.0


class JobMember(NamedTuple):
    """Which job a process joins, and as which rank."""

    job_name: str
    secret: str
    """Known only to the job's ranks on this host. Their sockets are named by it."""
    rank: int
    world_size: int
    peers: Sequence[Peer] = ()
    """The ranks that are known to be on this host already, as after a shrink."""
    title: str = ""
    """What messages call the job on all hosts. By default it is made from `job_name`."""
    role: str = ""
    """Empty for a job that was launched. See `JobInfo.role`."""
    home: Link | None = None
    """Where the process comes from, if that is no job of its own that hangless watches."""


class Job:
    """Owns a rank's context, groups and watchdog, and ends them in a fixed order.

    Whoever serves the job's groups registers what else must happen at its end, and then calls `start`.
    """

    def __init__(self, member: JobMember, settings: Settings) -> None:
        storage = open_storage(settings.dir, _identity(member, settings))
        info = JobInfo(
            member.job_name,
            member.world_size,
            str(storage.ledger_folder) if storage.ledger_folder else None,
            str(storage.report_folder) if storage.report_folder else None,
            quiet=not logging.getLogger("hangless").isEnabledFor(logging.WARNING),
            launcher_speaks=_launcher.is_watching(),
            title=member.title or job_title(member.job_name),
            role=member.role,
            ends_with_ranks=scheduler_job()[0] == "slurm",
        )
        root = storage.report_folder.parent if storage.report_folder else None
        events = event_settings(settings, root, info.title.removeprefix(job_title("")), info.ledger_folder)
        _launcher.record_arrival(info, member.rank, events)
        self.folder = storage.ledger_folder
        self.storage_warning = storage.warning
        self.context = RankContext(info, member.secret, settings, storage.ledger, member.peers, events)
        if member.home:
            self.context.links.add_unwatched(member.home)
        self.registry = GroupRegistry(self.context)
        self.watchdog = Watchdog(self.context, self.registry, _hooks.stack_dump, _is_idle)
        self.closed = False
        self.ends_with_last_group = True
        self.error_handlers: list[Callable[[BaseException], None]] = []
        """Run when the rank is about to leave with an exception, before its departure is described."""
        self.closers: list[Callable[[], None]] = []
        """Run in this order when the job ends, after its groups are closed and while the watchdog runs."""
        self.fork_closers: list[Callable[[], None]] = []
        """Run in a forked child, to close the parent's descriptors."""
        self.interrupt_handlers: list[Callable[[], None]] = []
        """Run in this order on Ctrl-C, to end the waits in which Python cannot raise KeyboardInterrupt."""
        self.idle_tests: list[Callable[[threading.Thread], bool]] = []
        """Each says whether a thread that may run the user's code has none to run just now."""

    def start(self) -> None:
        """Hooks the job into the process's exit, fork and signals, and starts its watchdog."""
        _hooks.register(self)
        if self.context.info.judges_stops:
            _hooks.delay_sigterm()
        for other in running_jobs():
            # Two launched jobs are only ever a job and its successor after a shrink.
            if other is not self and (other.context.info.role or self.context.info.role):
                self.context.links.connect(other.context.links)
        self.watchdog.start()

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Meanwhile the job outlives its last group, so that a shrink can put another in its place."""
        ends, self.ends_with_last_group = self.ends_with_last_group, False
        try:
            yield
        finally:
            self.ends_with_last_group = ends
            if ends and not self.registry.open_groups():
                self.leave(SHRINKING)

    @contextlib.contextmanager
    def grace(self, seconds: float, reason: str) -> Iterator[None]:
        """Notes a section during which the other ranks wait up to `seconds` longer for this one."""
        index = self.registry.next_index()
        grace = Grace(seconds, sanitize(reason, 200), time.monotonic())
        self.context.ledger.note(notes.Graced(index, grace))
        try:
            yield
        finally:
            self.context.ledger.note(notes.Graced(index, replace(grace, ended_at=time.monotonic())))

    def on_signal(self, signal: Signal) -> None:
        """Notes SIGINT or SIGTERM, so that the diagnosis can tell a job that was ended from a failed one."""
        self.context.signals.hear(signal)

    def record_signal(self) -> None:
        self.context.signals.record()
        if self.context.info.judges_stops and self.context.signals.awaits_judgement:
            self.context.alarm()

    def has_had_sigterm(self) -> bool:
        return self.context.signals.has_had_sigterm

    def await_judgement(self) -> None:
        """After SIGTERM under Slurm, waits for the job's last diagnosis. The exit waits for its hook."""
        context = self.context
        if context.info.judges_stops and context.signals.has_had_sigterm:
            if context.settings.on_verdict:
                _hooks.await_events_at_exit(context.info.ledger_folder)
            context.signals.note_final()
            self.record_signal()
            self.watchdog.await_judgement()

    def on_interrupt(self) -> None:
        for handler in self.interrupt_handlers:
            handler()

    def on_group_closed(self, group: SupervisedGroup, departure: Departure) -> None:
        was_last = self.registry.remove(group)
        if was_last and self.ends_with_last_group:
            self.close(departure)
        else:
            self.context.alarm()  # A peer that is still creating the group sees no other sign of this.

    def leave(self, how: str, error: BaseException | None = None) -> None:
        """Closes the job. `how` says what this rank did, as in "exited"."""
        try:
            for handler in self.error_handlers if error else ():
                handler(error)  # type: ignore[arg-type]
        finally:
            self.close(self.context.departure(how, error))

    def close(self, departure: Departure) -> None:
        """Ends the job on this rank, in bounded time. Later calls do nothing."""
        ledger = self.context.ledger
        with ledger.lock:
            if self.closed:
                return
            self.closed = True
        context = self.context
        has_failed = context.had_verdict or departure.failure or departure.status
        if has_failed and context.settings.on_verdict and not context.info.launcher_speaks:
            _hooks.await_events_at_exit(context.info.ledger_folder)
        # The steps run from the last to the first, and each even if Ctrl-C cuts another short.
        with contextlib.ExitStack() as steps:
            steps.callback(_hooks.unregister, self)
            steps.callback(self.context.links.close)
            steps.callback(self.watchdog.stop, _JOIN_TIMEOUT, self._close_ledger)
            for closer in reversed(self.closers):
                steps.callback(closer)
            steps.callback(ledger.note, notes.LeftJob(departure))
            for group in self.registry.open_groups():
                if owner := group.owner:
                    steps.callback(owner.close, departure)
            if context.info.judges_stops:  # First, so that the monitor judges the groups as they were.
                steps.callback(self.await_judgement)
                steps.callback(context.signals.before_departure)

    def _close_ledger(self) -> None:
        """The last step, on the watchdog's thread. A job that went well leaves no folder."""
        self.context.close_alarm()
        is_worth_keeping = self.context.had_verdict or self.context.links.have_verdict
        self.context.ledger.close(layout.CLOSED if is_worth_keeping else layout.CLOSED_CLEANLY)
        if self.folder:
            folders.remove_if_all_closed_cleanly(self.folder)

    def close_after_fork(self) -> None:
        """In a forked child, closes the parent's descriptors and tells nobody."""
        self.context.forked = True
        self.closed = True
        self.context.ledger.close_after_fork()  # First: it replaces the job lock, whose holder may be gone.
        self.context.close_alarm()
        for closer in self.fork_closers:
            closer()
        self.watchdog.close_after_fork()
        for group in self.registry.open_groups():
            if group.owner:
                group.owner.close_after_fork()


def running_jobs() -> list[Job]:
    """The jobs that this process is in, oldest first. Each side group is one."""
    return [job for job in _hooks.registered() if isinstance(job, Job)]


def job_title(name: str) -> str:
    """What messages call a launched job."""
    return f"job {name}"


def _is_idle(thread: threading.Thread) -> bool:
    """Whether a thread of any of this process's jobs has none of the user's code to run just now."""
    return any(is_idle(thread) for job in running_jobs() for is_idle in job.idle_tests)


def _identity(member: JobMember, settings: Settings) -> notes.Identity:
    status = status_of(os.getpid())
    if status is None:
        raise OSError(
            "hangless needs /proc to watch the ranks' processes. Mount /proc, or use another backend."
        )
    return notes.Identity(
        job=member.job_name,
        rank=member.rank,
        world_size=member.world_size,
        host=host_name(settings),
        pid=os.getpid(),
        started=status.started,
        buffer_size=settings.buffer_size,
        heartbeat_timeout=settings.heartbeat_timeout,
        libraries=library_folders(),
        warn_after=settings.warn_after,
        idle_timeout=settings.idle_timeout,
        role=member.role,
    )
