"""Watches the watchdogs. Silence alone gets a dump; with a verdict undelivered it ends the rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hangless.diagnosis._notices import silence_notice
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.monitor.local._stack_collector import StackCollector
from hangless.record import _layout as layout
from hangless.record._verdict import Verdict


class Heartbeats:
    def __init__(
        self,
        observer: Observer,
        inspector: StackCollector,
        decided: Mapping[str, Verdict],
        say: Callable[[str], None],
    ) -> None:
        self._observer = observer
        self._inspector = inspector
        self._decided = decided
        self._say = say
        self._dumped: dict[int, int] = {}  # Rank to the last heartbeat before its silence.

    def check(self) -> None:
        active = [watched for watched in self._observer.ranks.values() if watched.active]
        suspended = all(watched.stopped for watched in active)
        for watched in active:
            if watched.ledger and watched.header and watched.header.phase == layout.RUNNING:
                limit = watched.ledger.identity.heartbeat_timeout
                # Shorter gaps are the ordinary time between two beats.
                if watched.silent_for >= max(limit, 0.5):
                    self._on_silence(watched, watched.header.heartbeat_at, limit, suspended)

    def _on_silence(self, watched: RankProcess, last_beat: int, limit: float, job_is_suspended: bool) -> None:
        rank = watched.peer.rank
        undelivered = (g.key for g in watched.snapshot(0).groups if not g.left and not g.verdict)
        verdict = next((self._decided[key] for key in undelivered if key in self._decided), None)
        if verdict is None and job_is_suspended:
            watched.silent_for = 0.0
            return
        if (verdict is None and self._dumped.get(rank) == last_beat) or not self._inspector.ready([rank]):
            return
        snapshot = watched.snapshot(0)
        if (
            snapshot.death
            or snapshot.left
            or (watched.ledger and watched.ledger.header().heartbeat_at != last_beat)
        ):
            return
        self._dumped[rank] = last_beat
        self._say(silence_notice(snapshot, watched.silent_for, limit, verdict))
        if verdict:
            watched.silent_for = 0.0
            watched.kill()
