"""The hosts of a job that has several."""

from __future__ import annotations

from msgspec import Struct


class Host(Struct, frozen=True, array_like=True):
    id: str
    """Equal for processes that can share memory and see each other's pids."""
    name: str
    """For people."""
    address: str
    port: int
    """Where its monitor listens; 0 if no port was free."""
    ranks: tuple[int, ...]
    """Global ranks, as far as they are known."""


class Network(Struct, frozen=True):
    """What a rank has learned through the store. Later ones add hosts and ranks, and take none away."""

    secret: str
    """The same on all hosts, and known to nobody outside the job."""
    here: str
    """The id of this host."""
    hosts: tuple[Host, ...]
    unreachable_after: float
    """Infinite if no host is ever to count as lost."""
