"""NCCL's own messages, with NCCL_DEBUG set or after "Last error:" in torch's exception.

Sources: the format strings of NCCL 2.14 to 2.32; torch/csrc/distributed/c10d/NCCLUtils.hpp. All ranks in them
are numbered within the communicator. CUDA's errors inside NCCL are in `_cuda.py`.
"""

from __future__ import annotations

from dataclasses import replace

from hangless.importers.logs._events import Event, Meaning, Role, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs.formats._family import ADDRESS, RANK, Family
from hangless.record._verdict import Area, Cause

FAMILY = Family()


def _setup(advice: str, *, is_host_fault: bool = True) -> Meaning:
    return Meaning(Role.JOB_FAULT, Cause.TRANSPORT, Area.SETUP, advice, is_host_fault=is_host_fault)


_SHARED_GPU = _setup(
    "Call torch.cuda.set_device(LOCAL_RANK) before the first collective, and start no more ranks on a host "
    "than it has GPUs."
)
_SHARED_MEMORY = _setup("Enlarge /dev/shm or clear it. In a container, use --shm-size or --ipc=host.")
_NO_INTERFACE = _setup(
    "Set NCCL_SOCKET_IFNAME to an interface that the host has, and that reaches the others."
)
_NO_VERBS = _setup(
    "Check that the InfiniBand devices are usable in the job, and that `ulimit -l` is unlimited. "
    "NCCL_IB_DISABLE=1 does without them."
)
_NO_PEER_ACCESS = _setup(
    "Check the host's NVLinks and its Fabric Manager. NCCL_NVLS_ENABLE=0 does without NVLS."
)
_MIXED_VERSIONS = _setup("Install the same NCCL on all hosts.", is_host_fault=False)
_CANNOT_CONNECT = Meaning(
    Role.NETWORK,
    Cause.TRANSPORT,
    Area.SETUP,
    "Check that the address can be reached from there, and that NCCL_SOCKET_IFNAME names the right "
    "interface. "
    "If the connection was refused, the process at that address may have died.",
)
_INFINIBAND = Meaning(
    Role.NETWORK,
    Cause.TRANSPORT,
    Area.HARDWARE,
    "Check the InfiniBand ports, cables and switches between those hosts. "
    "A peer's death gives this error too, "
    "so read its log first.",
)
_OWN_INFINIBAND = replace(_INFINIBAND, is_host_fault=True)
_UNEQUAL_SIZES = Meaning(
    Role.JOB_FAULT,
    Cause.MISMATCH,
    Area.CODE,
    "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL to find the call. "
    "Also check that all ranks have the same NCCL settings.",
)
_DISCONNECTED = Meaning(Role.DISCONNECTED)
UNEXPLAINED_ERROR = Meaning(Role.UNCLEAR, advice="Run with NCCL_DEBUG=INFO, and NCCL will say what failed.")
_CUDA_FAILED = Meaning(Role.FAULT, Cause.RAISED, advice=UNEXPLAINED_ERROR.advice, weight=Weight.WEAK)
_PEER = rf"(?P<peer>{ADDRESS})<\d{{1,5}}>"


@FAMILY.reads(
    rf"rank (?P<rank>{RANK}) nranks (?P<size>{RANK})(?=\s)(?: cudaDev \d+(?: nvmlDev \d+)? busId "
    rf"(?P<bus>[\da-f]{{1,16}}))?",
    "nranks",
)
def _communicator(facts: LogFacts, message: Message) -> None:
    size = int(message.found["size"])
    if "parent" in message.rest:  # A split makes only a part of the job.
        facts.layout.see_rank(size - 1)
        return
    member = message.process._replace(rank=message.number("rank"), bus=int(message.found["bus"] or "0", 16))
    facts.note_start(message, is_again=facts.layout.add_member(size, member))


@FAMILY.reads(r"NCCL (?:error(?: in: \S{1,300},|:)|(?:\w+ ){1,2}?(?:failed|Error)(?: in \w+)?:) (?=[a-z])")
@FAMILY.reads(r"initialize NCCL communicator: (?=[a-z])")
def _result(facts: LogFacts, message: Message) -> None:
    """The first line of torch's exception. The reason, if NCCL gave one, follows in a later line."""
    result = message.rest.partition(",")[0].partition(" (")[0].partition(" - ")[0].strip()[:80]
    if result.startswith("remote process exited"):
        facts.report(message, _DISCONNECTED, "lost a connection to a peer")
    elif result.startswith("unhandled cuda error"):
        facts.report(message, _CUDA_FAILED, "had a CUDA error in NCCL")
    elif result.startswith(("unhandled system", "internal error", "invalid ")):
        facts.report(message, UNEXPLAINED_ERROR, f"had an NCCL error: {result}")


def _add_warning(regex: str, meaning: Meaning, what: str, word: str = "") -> None:
    """Add a message that NCCL also writes at the level INFO, where it goes on by other means."""

    @FAMILY.reads(regex, word)
    def read(facts: LogFacts, message: Message) -> None:
        if "NCCL INFO" not in message.prefix and "retrying" not in message.rest:
            words = what.format(**message.found.groupdict(""))
            # Only the copy in torch's exception shows that the process did not go on.
            is_warning = "NCCL WARN" in message.prefix and meaning.role is not Role.DISCONNECTED
            facts.add(Event(meaning, message.process, words, message.place, may_be_caught=is_warning))


_DUPLICATE = "a duplicate GPU: two ranks were given the same GPU"
_add_warning(r"Duplicate GPU detected", _SHARED_GPU, _DUPLICATE)
_add_warning(r"Multiple Ranks are using the same GPU", _SHARED_GPU, _DUPLICATE)
_NO_SEGMENT = "NCCL could not get shared memory in /dev/shm"
_add_warning(r"while (?:creating|attaching to) shared memory segment", _SHARED_MEMORY, _NO_SEGMENT, "segment")
_add_warning(r"failed to extend /dev/shm", _SHARED_MEMORY, _NO_SEGMENT, "/dev/shm")
_add_warning(r"posix_fallocate failed", _SHARED_MEMORY, _NO_SEGMENT)
_add_warning(
    r": no (?:socket )?interface found", _NO_INTERFACE, "NCCL found no network interface", "interface"
)
_add_warning(
    r"Mismatched NCCL version detected", _MIXED_VERSIONS, "the ranks have different versions of NCCL"
)
_add_warning(
    r"Failed to bind NVLink SHARP(?![^\n]{0,200}Proceeding)",
    replace(_NO_PEER_ACCESS, is_often_harmless=True),
    "NCCL could not set up NVLink SHARP (NVLS)",
    "SHARP",
)
_add_warning(
    r"ibv_(?P<call>reg_\w{1,20}|create_\w\w|alloc_pd) failed",
    _NO_VERBS,
    "NCCL could not set up InfiniBand: ibv_{call} failed",
)
_add_warning(
    r"failed to peer with device", _NO_PEER_ACCESS, "NCCL could not connect two GPUs of a host", "peer"
)
_add_warning(r"P2P is disabled between NVLINK", _NO_PEER_ACCESS, "NCCL found an NVLink disabled", "NVLINK")
_add_warning(r"ibv_modify_qp failed", _INFINIBAND, "could not connect over InfiniBand: ibv_modify_qp failed")
_add_warning(
    rf"completion from peer {_PEER} with", _INFINIBAND, "had an InfiniBand error in a transfer with {peer}"
)
_add_warning(r"Got completion with error", _INFINIBAND, "had an InfiniBand error in a transfer", "NET/IB")
_add_warning(r"async fatal event", _OWN_INFINIBAND, "had a fatal InfiniBand event", "fatal")
_add_warning(
    r"async (?:error )?event ?: (?P<event>port error|[\w\x20]{0,40}(?:catastrophic|fatal) error)",
    replace(_OWN_INFINIBAND, is_often_harmless=True),
    "had an InfiniBand event: {event}",
    "NET/IB",
)
_add_warning(rf"onnect to {_PEER} (?:failed|returned)", _CANNOT_CONNECT, "could not connect to {peer}")
_add_warning(
    r"Connect: (?:exceeded (?:retries|timeouts)|connect returned)",
    _CANNOT_CONNECT,
    "could not connect to a peer",
)
_add_warning(
    r"essage truncated ?: receiv",
    _UNEQUAL_SIZES,
    "ranks disagree on a call: NCCL got a truncated message",
    "truncated",
)
_add_warning(r"closed by remote peer", _DISCONNECTED, "lost a connection to a peer", "remote")
_add_warning(rf"Call to (?:recv from|send to) {_PEER} failed", _DISCONNECTED, "lost a connection to a peer")
