"""Takes this host's petitions to their arbiters, and brings back the answer or a refusal."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from hangless.monitor._hosts import Host
from hangless.monitor._protocol import NoArbiter
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import Decision, HostJoinRequest
from hangless.monitor.net._timing import Timing
from hangless.monitor.shrink._waiters import Waiters


@dataclass
class _Case:
    petition: HostJoinRequest
    answered_at: float
    sent_at: float = -math.inf


class Relay:
    def __init__(
        self, applicants: Waiters, roster: HostTable, pace: Timing, call: Callable[[Host, wire.Call], None]
    ) -> None:
        self._applicants, self._roster, self._pace, self._call = applicants, roster, pace, call
        self._cases: dict[str, _Case] = {}

    def _arbiter_of(self, petition: HostJoinRequest) -> Host | None:
        first_member = petition.members[0][0]
        return self._roster.hosts.get(self._roster.host_of.get(first_member, ""))

    def poll(self) -> None:
        now = self._pace.now()
        for petition in self._applicants.changes():
            earlier = self._cases.get(petition.group)
            self._cases[petition.group] = _Case(petition, earlier.answered_at if earlier else now)
        for group, case in list(self._cases.items()):
            arbiter, silent_for = self._arbiter_of(case.petition), now - case.answered_at
            if arbiter and now >= case.sent_at + self._pace.beat:
                case.sent_at = now
                self._call(arbiter, case.petition)
            if not case.petition.applications:
                del self._cases[group]
            # An arbiter answers once a beat, which may be longer than a short timeout.
            elif silent_for >= min(self._pace.limit, max(case.petition.timeout, 2 * self._pace.beat)):
                del self._cases[group]
                self._applicants.refuse(group, NoArbiter(arbiter.name if arbiter else "", silent_for))

    def on_answer(self, host: str, answer: wire.Undecided | Decision) -> None:
        case = self._cases.get(answer.group)
        arbiter = self._arbiter_of(case.petition) if case else None
        if case is None or arbiter is None or arbiter.id != host:
            return
        case.answered_at = self._pace.now()
        if isinstance(answer, Decision):
            del self._cases[answer.group]
            self._applicants.answer(answer, self._roster.here.ranks)
