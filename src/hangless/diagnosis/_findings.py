"""The findings of one diagnosis. Rules run in order, and the first to fail a group keeps it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hangless.diagnosis._exceptions import with_exceptions_in_flight
from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis.model._job_index import is_blameless
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.record._verdict import Verdict


class _Failure(NamedTuple):
    """What has been collected for one verdict. The fields are those of `Finding`."""

    groups: set[str]
    waiting: set[int]
    inspect: set[int]


class Findings:
    """Collects what the rules find, and tells each rule which groups earlier ones have dealt with."""

    def __init__(self, graph: WaitGraph) -> None:
        self.closed: dict[str, Verdict | None] = {}
        """The groups that have failed, with their verdict, and those that are held, with None.

        A group and its CUDA part are closed together. A rank that is told of one fails both.
        """
        self.warned: set[str] = set()
        """Groups whose stall has been explained already."""
        self._job = graph.job
        self._warnings: list[Finding] = []
        self._failures: dict[Verdict, _Failure] = {}
        self._waits: dict[str, list[Wait]] = defaultdict(list)
        for wait in graph.waits:
            self._waits[wait.call.group].append(wait)

    def waits_in(self, keys: Iterable[str]) -> list[Wait]:
        return [wait for key in keys for wait in self._waits[key]]

    def hold(self, keys: Iterable[str]) -> None:
        """Keeps later rules off these groups, whose verdict waits for more evidence."""
        for key in keys:
            for part in self._job.parts(key):
                self.closed.setdefault(part, None)

    def close(self, verdict: Verdict, keys: Iterable[str]) -> None:
        """Records that these groups have this verdict, without raising it anywhere."""
        self.closed.update((part, verdict) for key in keys for part in self._job.parts(key))

    def fail(
        self, verdict: Verdict, keys: Iterable[str], waits: Iterable[Wait], inspect: Iterable[int] = ()
    ) -> None:
        """Raises the verdict in those of these groups that have none yet."""
        if fresh := [key for key in keys if not self.closed.get(key)]:
            self.close(verdict, fresh)
            failure = self._failures.setdefault(verdict, _Failure(set(), set(), set()))
            failure.groups.update(fresh)
            failure.waiting.update(wait.rank for wait in waits)
            failure.inspect.update(inspect)

    def warn(self, verdict: Verdict, waits: list[Wait], inspect: Iterable[int]) -> None:
        """Adds a warning about these waits."""
        keys = frozenset(wait.call.group for wait in waits)
        waiting = tuple(sorted({wait.rank for wait in waits}))
        self.warned |= keys
        verdict = with_exceptions_in_flight(self._job, verdict, waiting)
        self._warnings.append(
            Finding(Action.WARN, verdict, keys, waiting, tuple(sorted(inspect)), stall=True)
        )

    def warn_without_wait(self, verdict: Verdict, key: str) -> None:
        """Adds a warning about something that holds nobody up."""
        self._warnings.append(Finding(Action.WARN, verdict, frozenset({key}), self._job.groups[key].members))

    def results(self) -> list[Finding]:
        """The failures, then the warnings that concern at least one group that is not closed."""
        failures = [
            Finding(
                Action.RAISE,
                with_exceptions_in_flight(self._job, verdict, waiting),
                frozenset(keys),
                tuple(sorted(waiting)),
                tuple(sorted(inspect)),
                blameless=is_blameless(verdict),
            )
            for verdict, (keys, waiting, inspect) in self._failures.items()
        ]
        return failures + [w for w in self._warnings if not all(key in self.closed for key in w.groups)]
