"""What the kernel and NVIDIA's driver write to `dmesg` and the system log.

Sources: mm/oom_kill.c in Linux; kernel_rc.c and osinit.c in NVIDIA's open GPU kernel modules. What each Xid
means is from NVIDIA's catalogue of Xids. Those that only inform, or follow from another, are left out.
"""

from __future__ import annotations

import re

from hangless.diagnosis._gpu_errors import Trouble
from hangless.importers.logs._events import Meaning, Process, Role, Topic, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs.formats._family import HOST, PID, Family
from hangless.record._verdict import Area, Cause

FAMILY = Family()

_SYSLOG_HOST = re.compile(rf"({HOST}) kernel:")
DRAIN_THE_HOST = Trouble.MEMORY.value
_BROKEN_GPU = Meaning(Role.FAULT, Cause.DIED, Area.HARDWARE, DRAIN_THE_HOST, Weight.PROOF, Topic.GPU, True)
_BROKEN_LINK = Meaning(
    Role.FAULT,
    Cause.DIED,
    Area.HARDWARE,
    "The fault may be at either end of the link. Drain the host, and test its NVLinks.",
    Weight.WEAK,
    Topic.GPU,
    is_host_fault=True,
)
_BAD_KERNEL = Meaning(
    Role.FAULT,
    Cause.DIED,
    Area.CODE,
    "A kernel usually causes this. "
    "Run with CUDA_LAUNCH_BLOCKING=1; if it is always the same GPU, test that GPU.",
    Weight.WEAK,
    Topic.GPU,
)
_XIDS = {
    13: (_BAD_KERNEL, "an exception in a kernel"),
    31: (_BAD_KERNEL, "an access to an invalid address"),
    43: (_BAD_KERNEL, "stopped by a fault in the program"),
    48: (_BROKEN_GPU, "a double-bit ECC error"),
    62: (_BROKEN_GPU, "its micro-controller halted"),
    64: (_BROKEN_GPU, "bad memory could not be remapped"),
    74: (_BROKEN_LINK, "an NVLink error"),
    79: (_BROKEN_GPU, "it has fallen off the bus"),
    94: (_BROKEN_GPU, "a contained ECC error"),
    95: (_BROKEN_GPU, "an uncontained ECC error"),
    119: (_BROKEN_GPU, "its firmware did not answer"),
    120: (_BROKEN_GPU, "an error in its firmware"),
    140: (_BROKEN_GPU, "an unrecovered ECC error"),
    **dict.fromkeys(range(144, 151), (_BROKEN_LINK, "an NVLink error")),
}
OUT_OF_MEMORY = Meaning(
    Role.FAULT,
    Cause.DIED,
    Area.SETUP,
    "Raise the job's memory limit, or use less: fewer DataLoader workers, or less data in each rank.",
    Weight.PROOF,
    Topic.KILL,
    is_host_fault=True,
)
KILLED_FOR_MEMORY = "was killed because its host or its job ran out of memory"
_PCI_ADDRESS = r"(?P<domain>[\da-fA-F]{4,8}):(?P<bus>[\da-fA-F]{2}):(?P<device>[\da-fA-F]{2})"


def _host(message: Message) -> str | None:
    found = _SYSLOG_HOST.search(message.line_start)
    return found[1] if found else None


def _report_xid(facts: LogFacts, message: Message, xid: int, pid: int | None) -> None:
    if xid in _XIDS and not re.search(r"Non-?fatal", message.rest):
        meaning, words = _XIDS[xid]
        bus = int("".join(message.found.group("domain", "bus", "device")) + "0", 16)
        process = Process(host=_host(message), pid=pid, bus=bus)
        facts.report(message, meaning, f"had a fault on its GPU: Xid {xid}, {words}", process)


@FAMILY.reads(
    rf"NVRM: Xid \((?:PCI:)?{_PCI_ADDRESS}[^)\n]{{0,40}}\): (?P<xid>\d{{1,3}}),(?: pid=(?P<pid>{PID}))?"
)
def _xid(facts: LogFacts, message: Message) -> None:
    _report_xid(facts, message, int(message.found["xid"]), message.number("pid"))


@FAMILY.reads(rf"NVRM: GPU (?:at )?{_PCI_ADDRESS}\.\d:? (?:GPU )?has fallen off the bus")
def _fallen_off_the_bus(facts: LogFacts, message: Message) -> None:
    _report_xid(facts, message, 79, None)


@FAMILY.reads(rf"memory(?: \(\w+\))?: Kill(?:ed)? process (?P<pid>{PID}) \(", "Kill")
def _killed_for_memory(facts: LogFacts, message: Message) -> None:
    process = Process(host=_host(message), pid=message.number("pid"))
    facts.report(message, OUT_OF_MEMORY, KILLED_FOR_MEMORY, process)
