"""Keeps pools alive between tests, up to a limit on the number of processes."""

from __future__ import annotations

from collections.abc import Callable

from hangless.testing._spec import Spec
from hangless.testing.pool._pool import Pool

_MAX_RANKS = 24  # In all pools together, unless one alone needs more.


class Pools:
    """A cache of one pool for each number of ranks and backend. The least recently used is closed first."""

    def __init__(self) -> None:
        self._pools: dict[tuple[int, str], Pool] = {}  # The least recently used comes first.

    def get(self, spec: Spec, start: Callable[[], Pool]) -> tuple[Pool, bool]:
        """A usable pool for `spec`, and whether `start` had to make it."""
        key = (spec.world_size, spec.backend)
        for stale in [key for key, pool in self._pools.items() if not pool.is_usable()]:
            self._pools.pop(stale).close()
        warm = self._pools.pop(key, None)
        while self._pools and spec.world_size + sum(size for size, _ in self._pools) > _MAX_RANKS:
            self._pools.pop(next(iter(self._pools))).close()
        self._pools[key] = warm or start()
        return self._pools[key], warm is None

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
