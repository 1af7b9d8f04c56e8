"""The description of a job's hosts, which ranks put together and pass to their monitor."""

from __future__ import annotations

from msgspec import Struct


class Host(Struct, frozen=True, array_like=True):
    """One host of a job: where its monitor can be reached, and which ranks run there."""

    id: str
    """Equal for processes that can share memory and see each other's pids."""
    name: str
    """The name that messages show."""
    address: str
    port: int
    """The port on which its monitor listens, or 0 if none was free."""
    ranks: tuple[int, ...]
    """Its global ranks, as far as they are known."""


class Network(Struct, frozen=True):
    """What a rank has learned about the job's hosts through the store.

    A later `Network` may add hosts and ranks, but never takes one away.
    """

    secret: str
    """The source of the monitors' keys. It is the same on all hosts, and unknown outside the job."""
    here: str
    """The id of this host."""
    hosts: tuple[Host, ...]
    unreachable_after: float
    """Seconds of silence after which a host counts as lost. Infinite if none ever should."""
