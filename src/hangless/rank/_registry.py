"""The groups that a rank is in, and the keys by which all ranks know each of them."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence

from hangless.rank._context import RankContext
from hangless.rank._supervised import SupervisedGroup
from hangless.record._notes import Joined
from hangless.record._snapshot import Membership


class GroupRegistry:
    """The open groups of one rank in one job."""

    def __init__(self, context: RankContext) -> None:
        self.dead: set[int] = set()
        """The global ranks that the monitor has reported dead. A group that forms later must hear of them."""
        self.numbering = 0
        """See `Membership.numbering`."""
        self._context = context
        self._groups: list[SupervisedGroup] = []
        self._indexes = itertools.count(1)
        self._name_uses: Counter[tuple[str, tuple[int, ...]]] = Counter()

    def next_index(self) -> int:
        """A new number by which the ledger can refer to a group or a grace."""
        return next(self._indexes)

    def new_membership(self, name: str, members: Sequence[int]) -> Membership:
        """Describes a new group. Its key is the same on all members, and no earlier group had it."""
        use = 0
        if not name.isdecimal():  # Torch counts its numbered groups up. Any other name can come again.
            use = self._name_uses[name, tuple(members)]
            self._name_uses[name, tuple(members)] += 1
        digest = hashlib.blake2b(repr(list(members)).encode(), digest_size=6).hexdigest()
        site = self._context.sites.here().site
        return Membership(f"{name}/{use}/{digest}", name, tuple(members), site=site, numbering=self.numbering)

    def note_group_of_others(self, name: str, members: Sequence[int]) -> None:
        """Notes a group that leaves this rank out, in case the other ranks think otherwise."""
        self._context.ledger.note(Joined(self.next_index(), self.new_membership(name, members)))

    def add(self, group: SupervisedGroup) -> None:
        """Puts a group under the watchdog. It must have its owner by now."""
        self._groups.append(group)

    def note_joined(self, group: SupervisedGroup) -> None:
        """Notes a group of this rank's in the ledger, which must come before any record of it."""
        self._context.ledger.note(Joined(group.index, group.membership))

    def remove(self, group: SupervisedGroup) -> bool:
        """Takes out a closed group. Returns whether it was the last."""
        with self._context.ledger.lock:  # So that of two threads that close groups, only one is last.
            self._groups.remove(group)
            return not self._groups

    def open_groups(self) -> list[SupervisedGroup]:
        """The groups that are not closed, oldest first. It is a copy, so no lock is needed."""
        return list(self._groups)

    def mark_rank_dead(self, global_rank: int) -> None:
        """Makes any call that waits for this rank, now or in a later group, wake the watchdog."""
        self.dead.add(global_rank)  # First, so that a group which forms meanwhile cannot miss it.
        for group in self.open_groups():
            group.mark_rank_dead(global_rank)
