"""Slurm's messages. A task is a rank only if srun starts the ranks itself, and not their launchers.

Sources: src/slurmd/slurmstepd/req.c, src/api/step_launch.c, src/srun/launch.c and task_cgroup_memory.c in
Slurm 22.05 and 24.11.
"""

from __future__ import annotations

import re
import signal
from itertools import islice

from hangless.importers.logs._events import Event, Meaning, Process, Role, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs._times import time_in
from hangless.importers.logs.formats._exits import note_exit
from hangless.importers.logs.formats._family import HOST, Family
from hangless.importers.logs.formats._kernel import KILLED_FOR_MEMORY, OUT_OF_MEMORY
from hangless.record._verdict import Area, Cause

FAMILY = Family()

_MAX_LISTED = 256  # How many hosts or tasks of one list are read.
_HOSTS = r"(?:[\w.-]|\[[\d,-]{1,400}\]|,(?=\w)){1,400}"
_HOST_LOST = Meaning(
    Role.HOST_LOST,
    Cause.UNREACHABLE,
    Area.HARDWARE,
    "Ask `scontrol show node` for the reason, and run the job again without that host.",
    is_host_fault=True,
)
_BAD_MEMORY = Meaning(
    Role.JOB_FAULT,
    Cause.DIED,
    Area.HARDWARE,
    "Drain the host, and have its memory tested.",
    is_host_fault=True,
)
_TIME_LIMIT = Meaning(
    Role.STOP,
    Cause.ABORTED,
    Area.SETUP,
    "No rank failed before that. Ask for more time, or resume from a checkpoint. "
    "If the job had stopped making "
    "progress, it may have hung.",
)
_TAKEN_AWAY = Meaning(
    Role.STOP, Cause.ABORTED, Area.SETUP, "No rank failed before that. Resume from the last checkpoint."
)
_NODE_FAILED = Meaning(
    Role.STOP,
    Cause.UNREACHABLE,
    Area.HARDWARE,
    "The log of slurmctld names the node. Run the job again without it.",
)
# Srun cancels the step in this way when a task fails, so it may follow from a rank's fault.
_CANCELLED = Meaning(
    Role.STOP, Cause.ABORTED, advice="Ask `sacct` who or what cancelled the job.", weight=Weight.WEAK
)
_REASONS = {
    "TIME LIMIT": (_TIME_LIMIT, "Slurm ended the job at its time limit"),
    "PREEMPTION": (_TAKEN_AWAY, "Slurm ended the job by preemption"),
    "JOB REQUEUE": (_TAKEN_AWAY, "Slurm ended the job to requeue it"),
    "NODE FAILURE": (_NODE_FAILED, "Slurm ended the job after a node failure"),
}
_SIGNALS = {
    "Killed": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
    "Segmentation": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus": signal.SIGBUS,
    "Illegal": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


def _numbers(ranges: str) -> list[str]:
    """The numbers in "08-10,12", with their leading zeros."""
    numbers = (
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    )
    return list(islice(numbers, _MAX_LISTED))


def _hosts(hostlist: str) -> list[str]:
    """The hosts in "gpu[08-10],login1"."""
    hosts = []
    for start, ranges, end in re.findall(r"([\w.-]+)(?:\[([\d,-]+)\]([\w.-]*))?", hostlist):
        hosts += [f"{start}{number}{end}" for number in _numbers(ranges)] if ranges else [start]
    return hosts[:_MAX_LISTED]


@FAMILY.reads(r"CANCELLED AT (?P<time>\S{1,40}) (?:\*\*\*|DUE (?:TO|to) (?P<reason>[A-Z][A-Z\x20]{0,40}))")
def _cancelled(facts: LogFacts, message: Message) -> None:
    """The host in this line only reports it."""
    reason = (message.found["reason"] or "").strip()
    meaning, what = _REASONS.get(reason, (_CANCELLED, "Slurm cancelled the job"))
    facts.add(Event(meaning, Process(), what, message.place._replace(time=time_in(message.found["time"]))))


@FAMILY.reads(rf"Node failure on (?P<hosts>{_HOSTS})(?=[\s\\\"])", "failure", floods=True)
def _node_failure(facts: LogFacts, message: Message) -> None:
    for host in _hosts(message.found["hosts"]):
        facts.report(message, _HOST_LOST, "failed", Process(host=host))


@FAMILY.reads(rf"ON (?P<host>{HOST}) UNCORRECTABLE MEMORY ERROR", "UNCORRECTABLE")
def _bad_memory(facts: LogFacts, message: Message) -> None:
    host = message.found["host"]
    facts.report(message, _BAD_MEMORY, f"{host} had an uncorrectable memory error", Process(host=host))


@FAMILY.reads(r"Detected \d+ oom[_-]kill event", "kill")
@FAMILY.reads(r"exceeded (?:virtual )?memory limit \(")
@FAMILY.reads(r"Exceeded job memory limit")
def _out_of_memory(facts: LogFacts, message: Message) -> None:
    host = re.search(rf"slurmstepd-({HOST}):", message.line_start)
    facts.report(message, OUT_OF_MEMORY, KILLED_FOR_MEMORY, Process(host=host[1] if host else None))


@FAMILY.reads(
    rf"error: (?P<hosts>{_HOSTS}): tasks? (?P<tasks>[\d,-]{{1,400}}): "
    rf"(?:Exited with exit code (?P<status>\d{{1,3}})|(?P<how>Out Of Memory|{'|'.join(_SIGNALS)}))",
    "srun",
)
def _task_ended(facts: LogFacts, message: Message) -> None:
    """Srun lists the tasks in the order in which it heard of their ends, and also those that it killed."""
    hosts = _hosts(message.found["hosts"])
    how = message.found["how"]
    for task in _numbers(message.found["tasks"]):
        process = Process(host=hosts[0] if len(hosts) == 1 else None, task=int(task))
        if how and how.startswith("Out"):
            facts.report(message, OUT_OF_MEMORY, KILLED_FOR_MEMORY, process)
        else:
            status = -_SIGNALS[how] if how else int(message.found["status"])
            note_exit(facts, message.place, process, status, is_first=False)
