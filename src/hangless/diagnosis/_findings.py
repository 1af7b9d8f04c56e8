"""The findings of one diagnosis. Rules run in order, and the first to fail a group keeps it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis.model._job_index import is_blameless
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.record._verdict import Verdict


class Findings:
    def __init__(self, graph: WaitGraph) -> None:
        self.closed: dict[str, Verdict | None] = {}
        """Groups that have failed, with their verdict, or are about to, with None.

        A group and its CUDA twin are closed together. A rank that is told of one fails both.
        """
        self.warned: set[str] = set()
        """Groups whose stall has been explained already."""
        self._job = graph.job
        self._warnings: list[Finding] = []
        self._failures: dict[Verdict, tuple[set[str], set[int], set[int]]] = {}
        self._waits: dict[str, list[Wait]] = defaultdict(list)
        for wait in graph.waits:
            self._waits[wait.call.group].append(wait)

    def waits_in(self, keys: Iterable[str]) -> list[Wait]:
        return [wait for key in keys for wait in self._waits[key]]

    def hold(self, keys: Iterable[str]) -> None:
        for key in keys:
            for part in self._job.parts(key):
                self.closed.setdefault(part, None)

    def close(self, verdict: Verdict, keys: Iterable[str]) -> None:
        self.closed.update((part, verdict) for key in keys for part in self._job.parts(key))

    def fail(
        self, verdict: Verdict, keys: Iterable[str], waits: Iterable[Wait], inspect: Iterable[int] = ()
    ) -> None:
        if fresh := [key for key in keys if not self.closed.get(key)]:
            self.close(verdict, fresh)
            groups, waiting, inspected = self._failures.setdefault(verdict, (set(), set(), set()))
            groups.update(fresh)
            waiting.update(wait.rank for wait in waits)
            inspected.update(inspect)

    def warn(self, verdict: Verdict, waits: list[Wait], inspect: Iterable[int]) -> None:
        keys = frozenset(wait.call.group for wait in waits)
        waiting = tuple(sorted({wait.rank for wait in waits}))
        self.warned |= keys
        self._warnings.append(
            Finding(Action.WARN, verdict, keys, waiting, tuple(sorted(inspect)), stall=True)
        )

    def warn_without_wait(self, verdict: Verdict, key: str) -> None:
        """A warning about something that holds nobody up."""
        self._warnings.append(Finding(Action.WARN, verdict, frozenset({key})))

    def results(self) -> list[Finding]:
        failures = [
            Finding(
                Action.RAISE,
                verdict,
                frozenset(keys),
                tuple(sorted(waiting)),
                tuple(sorted(inspect)),
                blameless=is_blameless(verdict),
            )
            for verdict, (keys, waiting, inspect) in self._failures.items()
        ]
        return failures + [w for w in self._warnings if not all(key in self.closed for key in w.groups)]
