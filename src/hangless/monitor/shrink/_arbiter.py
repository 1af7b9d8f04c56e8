"""Decides who is in a group after a shrink. There is one arbiter, so all ranks hear the same list."""

from __future__ import annotations

import math
import secrets
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.diagnosis._survivors import earlier_decision, left_out
from hangless.monitor.local._observer import MAX_COUNTED_GAP
from hangless.monitor.net._messages import Decision, HostJoinRequest
from hangless.monitor.net._rank_ranges import Runs, from_runs, to_runs
from hangless.record._folders import new_job_name
from hangless.record._snapshot import JobSnapshot

PORTS = struct.Struct("<HH")


@dataclass
class _Round:
    request: HostJoinRequest
    petitions: dict[bytes, HostJoinRequest] = field(default_factory=dict)
    renewed_at: dict[bytes, float] = field(default_factory=dict)
    excluded: set[int] = field(default_factory=set)
    exclusions: set[Runs] = field(default_factory=set)
    waited: float = 0.0
    checked_at: float = field(default_factory=time.monotonic)


class Arbiter:
    """A petition's source is whatever the answer can be sent back to."""

    def __init__(self) -> None:
        self._rounds: dict[str, _Round] = {}
        self._decisions: dict[str, tuple[Decision, dict[int, str]]] = {}

    @property
    def groups(self) -> list[Runs]:
        """The members of each group that waits for a decision."""
        return [round.request.members for round in self._rounds.values()]

    def hear(self, source: bytes, petition: HostJoinRequest, now: float = 0.0) -> bool:
        """Returns whether it is news."""
        if petition.group in self._decisions:
            return False
        round = self._rounds.setdefault(petition.group, _Round(petition))
        is_news = round.petitions.get(source) != petition
        round.petitions[source], round.renewed_at[source] = petition, now
        for application in petition.applications:
            # Of two ranks that exclude each other, the first stays.
            if application.rank not in round.excluded and application.exclude not in round.exclusions:
                round.exclusions.add(application.exclude)
                round.excluded.update(from_runs(application.exclude))
        return is_news

    def answer_to(self, petition: HostJoinRequest) -> Decision | None:
        if petition.group not in self._decisions:
            return None
        decision, out = self._decisions[petition.group]
        ranks = (application.rank for application in petition.applications)
        return replace(decision, reasons=tuple((rank, out[rank]) for rank in ranks if rank in out))

    def settle(self, job: JobSnapshot, renewed_since: float = -math.inf) -> Iterator[tuple[bytes, Decision]]:
        """Older petitions count as withdrawn, since a withdrawal may be lost."""
        for key, round in list(self._rounds.items()):
            now = time.monotonic()
            round.waited += min(now - round.checked_at, MAX_COUNTED_GAP)
            round.checked_at = now
            round.petitions = {
                source: petition
                for source, petition in round.petitions.items()
                if petition.applications and round.renewed_at[source] >= renewed_since
            }
            if not round.petitions or self._decide(job, key, round):
                del self._rounds[key]
            for source, petition in round.petitions.items():
                if decision := self.answer_to(petition):
                    yield source, decision

    def _decide(self, job: JobSnapshot, key: str, round: _Round) -> bool:
        members = from_runs(round.request.members)
        out = left_out(job, key, members) | dict.fromkeys(round.excluded, "it was excluded")
        if earlier := earlier_decision(job, key):
            self._decisions[key] = Decision(key, to_runs(earlier)), out
            return True
        joined = {a.rank: a.ports for petition in round.petitions.values() for a in petition.applications}
        if not {*joined, *out}.issuperset(members) and round.waited < round.request.timeout:
            return False
        decided = [rank for rank in members if rank in joined and rank not in out]
        ports = b"".join(PORTS.pack(*joined[rank]) for rank in decided)
        self._decisions[key] = (
            Decision(key, to_runs(decided), ports, new_job_name(), secrets.token_hex(16)),
            out,
        )
        return True
