"""The store through which ranks find each other, and torchrun's rendezvous.

Sources: TCPStore.cpp, socket.cpp and ProcessGroupNCCL.cpp in torch/csrc/distributed/c10d/;
distributed_c10d.py and elastic/rendezvous/ in torch/distributed/.
"""

from __future__ import annotations

from hangless.importers.logs._events import Absence, Event, Meaning, Process, Role, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs.formats._family import ADDRESS, RANK, Family
from hangless.record._verdict import Area, Cause

FAMILY = Family()

_CHECK_THE_START = (
    "Read the start of the other hosts' logs. Check that all were started, with the same number of ranks, "
    "and that they can reach MASTER_ADDR."
)
# It follows from whatever kept the others from joining.
_NEVER_JOINED = Meaning(Role.JOB_FAULT, Cause.ABSENT, Area.SETUP, _CHECK_THE_START, Weight.WEAK)
_PORT_IN_USE = Meaning(
    Role.JOB_FAULT,
    Cause.TRANSPORT,
    Area.SETUP,
    "Choose another MASTER_PORT, or end the earlier job that still holds this one.",
    is_host_fault=True,
)
_CANNOT_CONNECT = Meaning(
    Role.NETWORK,
    Cause.TRANSPORT,
    Area.SETUP,
    "Check that the first host's job has started, and that MASTER_ADDR and MASTER_PORT reach it.",
)
_SERVER = rf"\((?P<host>{ADDRESS}), (?P<port>\d{{1,5}})\)"
_TIMED_OUT = Meaning(Role.TIMED_OUT)
_STORE_LOST = Meaning(
    Role.FOLLOWED,
    advice="The store is served by rank 0 or by the first host's launcher. "
    "Read that host's log for why it ended.",
    is_often_harmless=True,
)


@FAMILY.reads(rf"world_size=(?P<size>{RANK}), (?:worker_count|num_workers_joined)=(?P<joined>{RANK}),")
@FAMILY.reads(rf"clients\. (?P<joined>{RANK})/(?P<size>{RANK}) clients joined", "clients")
def _never_joined(facts: LogFacts, message: Message) -> None:
    """Under torchrun the clients may be hosts, so their number is not the job's size."""
    joined = int(message.found["joined"])
    size = int(message.found["size"])
    what = f"only {joined} of {size} processes joined the store"
    if joined > size:
        what = f"{joined} processes joined the store, but the job should have {size}"
    facts.report(message, _NEVER_JOINED, what)


FAMILY.add(
    r"RendezvousTimeoutError(?![.\w])",
    _NEVER_JOINED,
    "not all hosts joined torchrun's rendezvous before its timeout",
)


@FAMILY.reads(r"The server socket has failed to listen on any", "listen")
@FAMILY.reads(r"Address already in use", "Address")
def _cannot_listen(facts: LogFacts, message: Message) -> None:
    """Torch also logs this before it tries another way, so only the exception counts."""
    if message.prefix.endswith(("RuntimeError: ", "DistNetworkError: ")):
        what = "the store could not listen"
        if "already in use" in message.found[0] + message.rest:
            what += ": its address is already in use"
        facts.report(message, _PORT_IN_USE, what)


@FAMILY.reads(rf"client socket has timed out after \w{{1,20}} while trying to connect to {_SERVER}", "socket")
@FAMILY.reads(rf"client socket has failed to connect to any network address of {_SERVER}", "socket")
def _cannot_connect(facts: LogFacts, message: Message) -> None:
    if "retrying" not in message.prefix:
        what = "could not connect to the store at {host}:{port} before its timeout".format(
            **message.found.groupdict()
        )
        is_logged = "[c10d]" in message.prefix
        facts.add(Event(_CANNOT_CONNECT, message.process, what, message.place, may_be_caught=is_logged))


@FAMILY.reads(
    rf"\[(?P<rank>{RANK})\] is setting up NCCL communicators? and retr(?:ie|ei)ving ncclUniqueIds? from "
    r"(?:\[0\] via c10d key-value store by key '(?P<key>[\d:]{1,20})')?",
    "ncclUniqueId",
)
def _wait_for_the_communicator(facts: LogFacts, message: Message) -> None:
    """The "[0]" is a literal. For a send or receive, the key holds two ranks, and the lower is awaited."""
    following = "".join(message.block.text[message.found.end() : message.found.end() + 120].split())
    if "timeout" not in following.lower():  # The store's server has gone, which says nothing of rank 0.
        facts.report(message, _STORE_LOST, "lost the connection to the store")
        return
    key = message.found["key"] or ""
    lower, is_pair, _ = key.partition(":")
    absent = (int(lower or 0) if is_pair else 0,) if key else ()
    detail = Absence(None if is_pair else message.number("rank"), absent, "the group's first NCCL call")
    what = "timed out in the store, waiting for the ncclUniqueId"
    facts.add(Event(_TIMED_OUT, message.process, what, message.place, detail))


@FAMILY.reads(r"Error: (?:Socket Timeout|wait timeout after \d)", "imeout")
def _timeout(facts: LogFacts, message: Message) -> None:
    facts.report(message, _TIMED_OUT, "timed out in the store")


@FAMILY.reads(r"ailed to recv, got 0 bytes", "recv,", floods=True)
@FAMILY.reads(r"connection to the C10d store has failed", "C10d")
@FAMILY.reads(r"maybe TCPStore server has shut down", "TCPStore", floods=True)
def _store_lost(facts: LogFacts, message: Message) -> None:
    # A background thread prints this on every rank that is alive, the one at fault included. It also does
    # so when a healthy job ends.
    is_raised = message.prefix.endswith(("Error: F", "Error: f", "Error: The "))
    process = message.process if is_raised else Process()
    what = "lost the connection to the store"
    facts.add(Event(_STORE_LOST, process, what, message.place, may_be_caught=not is_raised))
