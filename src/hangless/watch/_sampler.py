"""The thread that keeps the ledgers of a process's watched groups close enough to the truth.

In each round it reads the recorders' counters, which takes microseconds. It reads their entries, which takes
tens of milliseconds, only if a call has stood still, or if it is asked to.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import threading
import time
from queue import SimpleQueue

from hangless import _native
from hangless.compat._recorder import Recorder
from hangless.rank._context import RankContext
from hangless.rank._errors import handled_errors
from hangless.rank._lifecycle import Phase
from hangless.record import _layout as layout
from hangless.system._threads import start_thread
from hangless.watch._attribution import assign_waiters
from hangless.watch._errors import first_traceback, is_from_wrapper, new_peer_error
from hangless.watch._part import Part
from hangless.watch._reader import RecorderReader
from hangless.watch._reading_budget import ReadingBudget
from hangless.watch._readings import Readings, Request, add_lines
from hangless.watch._waiting_threads import WaitFinder, WaitingThread
from hangless.watch._warnings import harmlessly, warn_once

# Between two rounds: while calls move, and while one is pending on record.
_ROUND_INTERVAL = 0.3
_STALLED_INTERVAL = 0.05
# Rounds are made rarer if they would take more than this share of the time, as with thousands of ranks.
_MAX_SHARE = 0.002
_MAX_ROUND_INTERVAL = 1.0
# A call is read once it has stood still this long, or for this many times as long as a reading takes.
_STALL = 0.35
_STALL_PER_READING_COST = 4
# However often the job waits, a call is read after this, or after half of `warn_after` if that is less.
_MAX_STALL = 15.0
# For this long after a rank has died or left, a call is read as soon as it is seen to wait.
_ALERT_DURATION = 5.0
# A longer gap between two rounds means that the rank was suspended. No more of it counts.
_MAX_COUNTED_GAP = 2 * _ROUND_INTERVAL
# A destroyed subgroup is read this many times a reading's cost after the last reading, unless asked sooner.
_DEPARTURE_DELAY_PER_READING_COST = 200
# Whoever asks for a sample goes on without it after this. The watchdog must answer and beat sooner.
_SAMPLE_TIMEOUT = 1.0
_WATCHDOG_SAMPLE_TIMEOUT = 0.25
# A reading that takes this much longer than usual counts as blocked.
_BLOCKED_TIMEOUT = 5.0
# How long SIGABRT waits for this thread to notice, and in all. A mismatch has its verdict within 2 s.
_ABORT_NOTICE_TIMEOUT_NS = 200_000_000
_ABORT_TIMEOUT_NS = 2_500_000_000


class Sampler:
    """The process's one sampler, since the recorders are the process's too. With no part, it sleeps.

    Other threads reach it only through queues, so that a signal handler or a finalizer may call it too.
    """

    def __init__(self) -> None:
        self._parts: list[Part] = []
        """Replaced whole, since other threads read it."""
        self._added: SimpleQueue[Part] = SimpleQueue()
        self._requests: SimpleQueue[Request] = SimpleQueue()
        self._readers: dict[Recorder, RecorderReader] = {}
        self._readings = Readings()
        self._budget = ReadingBudget()
        self._finder = WaitFinder()
        self._alert_until = 0.0
        self._stall_in = math.inf
        """The seconds until a call that a thread seems to wait for will have stood still long enough."""
        self._sampled_in_full_at = 0.0
        self._has_failed = False
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = start_thread("sampler", self._run)
        _native.delay_aborts(self._wake_fd, _ABORT_NOTICE_TIMEOUT_NS, _ABORT_TIMEOUT_NS)

    # What other threads call

    def reader_of(self, recorder: Recorder) -> RecorderReader:
        return self._readers.setdefault(recorder, RecorderReader(recorder))

    def add(self, part: Part) -> None:
        ledger = part.context.ledger
        if ledger.native and not ledger.native.load(layout.SAMPLED_AT):  # Until now, no call can be missing.
            ledger.store(layout.SAMPLED_AT, time.monotonic_ns())
        part.context.sample_calls = self._sample_for_monitor
        self._added.put(part)
        if not self._parts:  # Otherwise a round is coming anyway.
            self._wake()

    def alert(self) -> None:
        """Says that a rank has died or left, so that any wait may now be for good."""
        self._alert_until = time.monotonic() + _ALERT_DURATION
        self._wake()

    def _sample_for_monitor(self, is_urgent: bool) -> None:
        if is_urgent:
            self.alert()
        self.sample(Request(is_from_monitor=True, wants_lines=is_urgent), _WATCHDOG_SAMPLE_TIMEOUT)

    def sample_in_full(self, since: float = math.inf) -> None:
        """Does nothing if such a sample has begun after `since`."""
        if self._sampled_in_full_at <= since:
            self.sample(Request(is_last=True))

    def begin_full_sample(self) -> None:
        self.sample(Request(is_last=True), timeout=0.0)

    def sample(self, request: Request, timeout: float = _SAMPLE_TIMEOUT) -> None:
        """Has the next round read what has changed, and waits for that for at most `timeout`."""
        if self._can_read() and threading.current_thread() is not self._thread:
            self._requests.put(request)
            self._wake()
            request.is_served.wait(timeout)

    def _can_read(self) -> bool:
        return not (self._has_failed or self._has_been_reading_for(_SAMPLE_TIMEOUT))

    def _has_been_reading_for(self, seconds: float) -> bool:
        """Whether a reading is under way that has taken this much longer than usual."""
        since = self._readings.under_way_since
        return since is not None and time.monotonic() - since > seconds + 4 * self._reading_cost

    def check(self) -> None:
        """Warns if a reading is blocked, which the sampler's own thread cannot do."""
        parts = self._parts
        if parts and self._has_been_reading_for(_BLOCKED_TIMEOUT):
            warn_once("reading torch's Flight Recorder does not return", parts[0].context)

    def await_verdicts(self, *, has_timed_out: bool) -> None:
        """Waits for the verdicts on the calls that have failed. `has_timed_out` says that one just has."""
        if threading.current_thread() is self._thread:
            return
        parts = [part for part in self._parts if not part.is_stopped]
        failed = [part for part in parts if part.needs_verdict]
        is_blind = not self._can_read() or any(part.is_unreadable for part in parts)
        if has_timed_out and is_blind and not failed:  # The call is unknown, but the rank has only waited.
            failed = [part for part in parts[:1] if not part.context.had_verdict]
        for part in failed:
            part.await_verdict()

    def _wake(self) -> None:
        if self._wake_fd >= 0:
            os.eventfd_write(self._wake_fd, 1)

    def close_after_fork(self) -> None:
        self._has_failed = True
        fd, self._wake_fd = self._wake_fd, -1
        _native.delay_aborts(-1)
        os.close(fd)

    # The sampler's thread

    @property
    def _reading_cost(self) -> float:
        return max((reader.reading_cost for reader in list(self._readers.values())), default=0.0)

    def _run(self) -> None:
        sources = select.poll()
        sources.register(self._wake_fd, select.POLLIN)
        last_round_at = time.monotonic()
        while True:
            interval = self._interval()
            sources.poll(interval * 1000 if self._parts or self._added.qsize() else None)
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._wake_fd)
            now = time.monotonic()
            self._serve(min(now - last_round_at, max(_MAX_COUNTED_GAP, interval)))
            last_round_at = now

    def _serve(self, elapsed: float) -> None:
        """Does one round, and then lets go on whoever has asked for it, or is aborting."""
        began_at = time.monotonic()
        requests = [self._requests.get() for _ in range(self._requests.qsize())]
        # After the requests, so that a part which was added before one of them is there.
        parts = [*self._parts, *(self._added.get() for _ in range(self._added.qsize()))]
        self._parts = [part for part in parts if part.supervised.phase is not Phase.CLOSED]
        is_aborting = _native.notice_abort()
        if self._parts:
            self._round_or_give_up(elapsed, [*requests, Request()] if is_aborting else requests)
        else:
            self._readings.last_calls = {}  # They would keep the job's objects alive.
        if any(request.is_last for request in requests):
            self._sampled_in_full_at = began_at
        for request in requests:
            request.is_served.set()
        # Gloo aborts a rank whose sizes differ from a peer's. Its pending call ends with that verdict.
        if is_aborting and not any(part.has_collectives_on_gloo for part in self._parts):
            _native.release_abort()

    def _interval(self) -> float:
        is_stalled = any(call.waited or call.error for part in self._parts for call in part.open_calls())
        if is_stalled or time.monotonic() < self._alert_until:
            return _STALLED_INTERVAL
        cost = sum(reader.counting_cost for reader in list(self._readers.values()))
        interval = min(max(_ROUND_INTERVAL, cost / _MAX_SHARE), _MAX_ROUND_INTERVAL)
        return max(_STALLED_INTERVAL, min(interval, self._stall_in))

    def _round_or_give_up(self, elapsed: float, requests: list[Request]) -> None:
        """After a fault, the ledgers stay as old as they are. Only the wrappers' records go on."""
        self._stall_in = math.inf
        now = time.monotonic_ns()  # Before anything is read, so that all of it held at this time.
        has_failed_before, has_succeeded = self._has_failed, False
        with harmlessly(self._parts[0].context):
            for part in self._parts:
                for call in list(part.waits):
                    call.renew(now, int(elapsed * 1e9))
            # Torch changes the recorder's table of groups, unlocked, as it ends a creation.
            is_creating = any(part.is_just_being_created(_STALL) for part in self._parts)
            if not has_failed_before and (requests or not is_creating):
                self._round(now, elapsed, requests)
            self._note_departures()
            has_succeeded = True
        if not (has_succeeded or has_failed_before):
            self._has_failed = True
            for part in self._parts:
                with part.context.ledger.lock:
                    if part.copied:
                        part.copied.end(None)

    def _round(self, now: int, elapsed: float, requests: list[Request]) -> None:
        parts = self._parts
        copying = [(part, part.copied) for part in parts if part.copied]
        readers = list(dict.fromkeys(copied.reader for _, copied in copying))
        contexts = list(dict.fromkeys(part.context for part in parts))
        have_moved = [reader.count(elapsed) for reader in readers]  # A list, to skip none.
        if any(have_moved):
            for context in contexts:
                context.ledger.touch()
        requests = [*requests, *_unreported_errors()]

        stall = self._stall(elapsed, contexts[0])
        short_stall = _STALLED_INTERVAL / 2 if time.monotonic() < self._alert_until else stall
        has_pending = any(copied.pending for _, copied in copying)
        is_still = any(reader.has_unread_standstill(short_stall / 4) for reader in readers)
        threads = self._look(has_pending or is_still or bool(requests))
        times_left = (reader.time_to_standstill(stall) for reader in readers if self._finder.has_candidates)
        self._stall_in = min(times_left, default=math.inf)
        is_waiting = bool(threads) or any(_is_stalled(context, now) for context in contexts)
        is_wanted = bool(requests) or self._is_departure_due()
        has_news = any(request.error or request.refused_at for request in requests)
        is_asked_for_news = any(request.is_from_monitor for request in requests)
        due = [
            reader
            for reader in readers
            if has_news
            or (is_wanted and not reader.is_current)
            or (is_waiting and reader.has_unread_standstill(short_stall))
            or (is_asked_for_news and reader.recorder.is_older_nccl)
            or reader.is_due(stall, has_pending=has_pending)
        ]
        if due:
            self._budget.spend()
            self._readings.read(parts, due, requests)
            threads = self._look(True)  # So that a thread which waits now gives its line to the new record.

        is_current = all(reader.is_current for reader in readers)
        if due or has_pending:
            for part, copied in copying:
                with part.context.ledger.lock:
                    copied.withdraw_outdated()
            sees_all = is_current and not self._readings.has_unwatched_calls
            assign_waiters(parts, threads, self._readings.last_calls, sees_all=sees_all)
            for reader in readers if any(request.wants_lines for request in requests) else ():
                add_lines(parts, reader)
            for _, copied in copying:
                copied.renew(now, int(elapsed * 1e9))
        for context in contexts if is_current else ():
            if not any(part.is_unreadable for part in parts if part.context is context):
                context.ledger.store(layout.SAMPLED_AT, now)

    def _stall(self, elapsed: float, context: RankContext) -> float:
        """For how long a call must now stand still to be read."""
        cost = self._reading_cost
        self._budget.earn(elapsed, cost)
        least = max(_STALL, _STALL_PER_READING_COST * cost)
        return max(least, min(least * self._budget.factor, _MAX_STALL, context.settings.warn_after / 2))

    def _look(self, is_worth_it: bool) -> list[WaitingThread]:
        if is_worth_it:
            return self._finder.look()
        self._finder.forget()
        return []

    def _is_departure_due(self) -> bool:
        due_at = self._readings.ended_at + _DEPARTURE_DELAY_PER_READING_COST * self._reading_cost
        return time.monotonic() > due_at and any(part.departure for part in self._parts)

    def _note_departures(self) -> None:
        """Closes the parts that the rank has left, once all their calls are on record."""
        for part in self._parts:
            if part.departure and (self._has_failed or not part.copied or part.copied.reader.is_current):
                part.close(part.departure)


def _unreported_errors() -> list[Request]:
    """The peers' errors that threads are handling, and that came through no wrapper, as DDP's do."""
    errors = ((ident, handled) for ident, handled in handled_errors().items() if not is_from_wrapper(handled))
    found = ((ident, handled, new_peer_error(handled)) for ident, handled in errors)
    return [
        Request(thread=str(ident), error=error, trace=first_traceback(handled))
        for ident, handled, error in found
        if error
    ]


def _is_stalled(context: RankContext, now: int) -> bool:
    """Whether the rank is blocked in a call that is on record, of any group."""
    return now - context.ledger.stalled_at() < _ROUND_INTERVAL * 1e9
