"""Lets only one list of members have each of torch's group numbers.

Ranks that each create only their own subgroup give one number to groups with no member in common. Each of
those could form, and a short job would end before a monitor had compared the lists. So a subgroup first
claims its number in the store. One that comes second does not form, and waits for its verdict instead.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeAlias

from hangless.group.rendezvous._store import RendezvousStore
from hangless.record._snapshot import Membership
from hangless.system._background import BackgroundTask

# Waits until its first argument returns True, and sleeps with its second meanwhile.
Wait: TypeAlias = Callable[[Callable[[], bool], Callable[[float], None]], None]

# After this, a group forms without the store's answer. A lost store must not keep a healthy job waiting.
_STORE_TIMEOUT = 1.0
# After this, a group that came second forms all the same, since the monitors cannot see the first.
_VERDICT_TIMEOUT = 5.0


class NumberClaims:
    """The claims that one rank makes in one job."""

    def __init__(self) -> None:
        self._last: BackgroundTask[str] | None = None

    def claim(
        self, store: RendezvousStore, group: Membership, world_size: int, timeout: float, wait: Wait
    ) -> None:
        """Returns once the group may form. `timeout` is the group's, which a slow store must not use up."""
        # A group of all ranks cannot form unless all agree, and one of a single rank mixes up nothing.
        can_conflict = group.name.isdecimal() and 1 < len(group.members) < world_size and not group.by_split
        store_is_lost = self._last is not None and self._last.result is None
        if store_is_lost or not can_conflict:
            return
        key = f"group number {group.numbering}/{group.name}"
        task = self._last = BackgroundTask(lambda _: store.first(key, group.key))
        began_at = time.monotonic()

        def may_form() -> bool:
            if task.error or task.result == group.key:
                return True
            limit = _VERDICT_TIMEOUT if task.result else min(_STORE_TIMEOUT, timeout / 2)
            return time.monotonic() > began_at + limit

        wait(may_form, task.pause)
