"""The arbiter, which decides who is in a group after a shrink."""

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
from hangless.monitor.net._rank_ranges import RankRanges, from_ranges, to_ranges
from hangless.record._folders import new_job_name
from hangless.record._snapshot import JobSnapshot

# One member's entry in `Decision.ports`: its port for a store, then its port for a monitor.
PORTS = struct.Struct("<HH")


@dataclass
class _PendingShrink:
    """The shrink of one group, while it is not decided."""

    first_request: HostJoinRequest
    """It gives the group's members and the timeout."""
    requests: dict[bytes, HostJoinRequest] = field(default_factory=dict)
    """The latest request from each route."""
    renewed_at: dict[bytes, float] = field(default_factory=dict)
    excluded: set[int] = field(default_factory=set)
    seen_exclusions: set[RankRanges] = field(default_factory=set)
    """The lists that are in `excluded` already. Most ranks send the same, and it is expanded once."""
    waited: float = 0.0
    """The seconds since the first request, without those for which the monitor was suspended."""
    checked_at: float = field(default_factory=time.monotonic)


class Arbiter:
    """Decides which ranks are in a group after a shrink.

    It waits until each member has asked to join or is known to be out, or until the timeout. Only one
    monitor decides for a group, so all ranks get the same list. A route says where a host's request came
    from, and so where its answer goes.
    """

    def __init__(self) -> None:
        self._pending: dict[str, _PendingShrink] = {}
        # Each decision, with the reason for each rank that it leaves out.
        self._decisions: dict[str, tuple[Decision, dict[int, str]]] = {}

    @property
    def groups(self) -> list[RankRanges]:
        """The members of each group that waits for a decision."""
        return [shrink.first_request.members for shrink in self._pending.values()]

    def on_request(self, route: bytes, request: HostJoinRequest, now: float = 0.0) -> bool:
        """Records or renews a host's request. Returns whether it says anything new."""
        if request.group in self._decisions:
            return False
        shrink = self._pending.setdefault(request.group, _PendingShrink(request))
        is_new = shrink.requests.get(route) != request
        shrink.requests[route] = request
        shrink.renewed_at[route] = now
        for join in request.ranks:
            # Of two ranks that exclude each other, the one that asked first stays.
            if join.rank not in shrink.excluded and join.exclude not in shrink.seen_exclusions:
                shrink.seen_exclusions.add(join.exclude)
                shrink.excluded.update(from_ranges(join.exclude))
        return is_new

    def decision_for(self, request: HostJoinRequest) -> Decision | None:
        """The group's decision, if there is one, with the reasons that concern this request's ranks."""
        if request.group not in self._decisions:
            return None
        decision, reasons = self._decisions[request.group]
        ranks = (join.rank for join in request.ranks)
        return replace(decision, reasons=tuple((rank, reasons[rank]) for rank in ranks if rank in reasons))

    def decide(self, job: JobSnapshot, renewed_since: float = -math.inf) -> Iterator[tuple[bytes, Decision]]:
        """Decides the shrinks that are ready, and yields each answer with its route.

        A request that is older than `renewed_since` counts as withdrawn, since a withdrawal may be lost.
        """
        for key, shrink in list(self._pending.items()):
            now = time.monotonic()
            shrink.waited += min(now - shrink.checked_at, MAX_COUNTED_GAP)
            shrink.checked_at = now
            shrink.requests = {
                route: request
                for route, request in shrink.requests.items()
                if request.ranks and shrink.renewed_at[route] >= renewed_since
            }
            if not shrink.requests or self._try_to_decide(job, key, shrink):
                del self._pending[key]
            for route, request in shrink.requests.items():
                if decision := self.decision_for(request):
                    yield route, decision

    def _try_to_decide(self, job: JobSnapshot, key: str, shrink: _PendingShrink) -> bool:
        members = from_ranges(shrink.first_request.members)
        reasons = left_out(job, key, members) | dict.fromkeys(shrink.excluded, "it was excluded")
        if earlier := earlier_decision(job, key):  # That of a monitor which has since been lost.
            self._decisions[key] = Decision(key, to_ranges(earlier)), reasons
            return True
        ports_of = {join.rank: join.ports for request in shrink.requests.values() for join in request.ranks}
        all_accounted_for = {*ports_of, *reasons}.issuperset(members)
        if not all_accounted_for and shrink.waited < shrink.first_request.timeout:
            return False
        admitted = [rank for rank in members if rank in ports_of and rank not in reasons]
        ports = b"".join(PORTS.pack(*ports_of[rank]) for rank in admitted)
        decision = Decision(key, to_ranges(admitted), ports, new_job_name(), secrets.token_hex(16))
        self._decisions[key] = decision, reasons
        return True
