"""Gloo's messages. They name a peer by its address, never by its rank.

Sources: gloo/transport/tcp/ (pair.cc, unbound_buffer.cc, device.cc) as built into torch 1.10 to 2.16.
"""

from __future__ import annotations

from hangless.importers.logs._events import Meaning, Role
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs.formats._family import RANK, Family
from hangless.record._verdict import Area, Cause

FAMILY = Family()

_TIMED_OUT = Meaning(Role.TIMED_OUT)
_DISCONNECTED = Meaning(Role.DISCONNECTED)
_CHOOSE_INTERFACE = "Set GLOO_SOCKET_IFNAME to an interface that the host has, and that reaches the others."
_NO_INTERFACE = Meaning(Role.JOB_FAULT, Cause.TRANSPORT, Area.SETUP, _CHOOSE_INTERFACE, is_host_fault=True)
_CANNOT_CONNECT = Meaning(
    Role.NETWORK,
    Cause.TRANSPORT,
    Area.SETUP,
    f"{_CHOOSE_INTERFACE} If the connection was refused or reset, a peer may have died.",
)
_UNEQUAL_SIZES = Meaning(
    Role.JOB_FAULT, Cause.MISMATCH, Area.CODE, "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL to find the call."
)

FAMILY.add(
    r"Timed out waiting \d{1,18}ms for (?:recv|send) operation", _TIMED_OUT, "timed out in a Gloo call"
)
FAMILY.add(r"Application timeout caused pair closure", _TIMED_OUT, "timed out in a Gloo call")
FAMILY.add(
    r"connectFullMesh failed", _CANNOT_CONNECT, "could not connect to its peers over Gloo (connectFullMesh)"
)
FAMILY.add(
    r"Unable to find (?:address|interface) for: (?P<name>\S{1,64})",
    _NO_INTERFACE,
    "Gloo found no network interface {name}",
)
FAMILY.add(
    r"op\.preamble\.length <= op\.nbytes",
    _UNEQUAL_SIZES,
    "ranks made a call with different sizes: Gloo received more data than expected",
    "preamble",
)


@FAMILY.reads(r"Connection (?:closed|reset) by peer", "peer")
@FAMILY.reads(r"writev \[[^\n]{0,80}Broken pipe")
def _disconnected(facts: LogFacts, message: Message) -> None:
    # Any library can report a broken connection. Gloo's message begins with its source file.
    is_gloos = "gloo" in message.prefix.lower() or "pair.cc" in message.prefix
    if is_gloos and not ("connectFullMesh" in message.prefix or "willRetry=1" in message.prefix):
        facts.report(message, _DISCONNECTED, "lost a connection to a peer")


@FAMILY.reads(rf"\[Gloo\] Rank (?P<rank>{RANK}) is connected to (?P<peers>{RANK}) peer", "[Gloo]")
def _connected(facts: LogFacts, message: Message) -> None:
    """Each member of each new group prints this, with its rank in the group."""
    member = message.process._replace(rank=message.number("rank"))
    facts.layout.add_member(int(message.found["peers"]) + 1, member)
