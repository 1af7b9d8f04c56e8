"""What the launchers have in common: how a process ended, and a signal that ends the job."""

from __future__ import annotations

import signal

from hangless.diagnosis._text import signal_name
from hangless.importers.logs._events import Event, Exit, Meaning, Place, Process, Role, Topic, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._layout import remember
from hangless.importers.logs._message import Message
from hangless.record._verdict import Area, Cause

_SHELL_SIGNAL_BASE = 128  # A shell reports death by a signal as this plus the signal's number.

_KILLED = Meaning(
    Role.EXIT,
    Cause.DIED,
    advice="SIGKILL usually comes from the kernel, when memory runs out, or from the scheduler. "
    "Look at `dmesg -T` on that host, and at the job's memory limit.",
    topic=Topic.KILL,
)
_CRASHED = Meaning(
    Role.EXIT,
    Cause.DIED,
    Area.CODE,
    "Native code crashed. Run with PYTHONFAULTHANDLER=1 to get the line of Python that called it.",
)
_BUS_ERROR = Meaning(
    Role.EXIT,
    Cause.DIED,
    advice="SIGBUS usually means that /dev/shm is full, or that a mapped file was cut short or lost.",
)
_ABORTED = Meaning(
    Role.EXIT,
    Cause.DIED,
    advice="NCCL's watchdog also aborts ranks that only waited. Read what the process wrote before it ended.",
    weight=Weight.WEAK,
)
_FAILED = Meaning(
    Role.EXIT, Cause.DIED, advice="Read what the process wrote before it ended.", weight=Weight.WEAK
)
_BY_SIGNAL: dict[int, Meaning] = {
    signal.SIGKILL: _KILLED,
    signal.SIGSEGV: _CRASHED,
    signal.SIGILL: _CRASHED,
    signal.SIGFPE: _CRASHED,
    signal.SIGBUS: _BUS_ERROR,
    signal.SIGABRT: _ABORTED,
}
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_SIGNALLED = Meaning(Role.SIGNALLED)
_STOPPED = Meaning(
    Role.STOP,
    Cause.ABORTED,
    advice="The signal came from outside these processes. "
    "Ask the scheduler why, and read the other hosts' logs.",
    weight=Weight.WEAK,
)
_HUNG_UP = Meaning(
    Role.STOP,
    Cause.ABORTED,
    Area.SETUP,
    "SIGHUP comes when the terminal closes, and nohup does not shield torchrun. "
    "Start it in tmux or with setsid.",
    Weight.WEAK,
)


def signal_number(name: str) -> int | None:
    """The signal in "15", "SIGTERM" or "Signals.SIGTERM", or None."""
    if name.isdecimal():
        return int(name)
    return signal.Signals.__members__.get(name.rpartition(".")[2])


def note_exit(facts: LogFacts, place: Place, process: Process, status: int, *, is_first: bool) -> None:
    """Note that a process ended with this status, which is negative for a signal."""
    if status - _SHELL_SIGNAL_BASE in (*_BY_SIGNAL, *_STOP_SIGNALS):
        status = _SHELL_SIGNAL_BASE - status
    if not status:
        return
    what = f"was killed by {signal_name(-status)}" if status < 0 else f"ended with status {status}"
    if -status not in _STOP_SIGNALS:
        facts.add(Event(_BY_SIGNAL.get(-status, _FAILED), process, what, place, Exit(status, is_first)))
    elif is_first:
        facts.layout.learn(process)
        note_stop(facts, place, -status)
    else:
        facts.add(Event(_SIGNALLED, process, what, place))


def note_signalled(facts: LogFacts, message: Message, launcher: int | None) -> None:
    """Note that a launcher is ending the process whose number is in the message's group `pid`."""
    pid = int(message.found["pid"])
    remember(facts.layout.launched, pid, launcher)
    facts.report(message, _SIGNALLED, "was stopped by its launcher", message.origin._replace(pid=pid))


def note_stop(facts: LogFacts, place: Place, number: int) -> None:
    """Note that a signal from outside has reached the job."""
    meaning = _HUNG_UP if number == signal.SIGHUP else _STOPPED
    facts.add(Event(meaning, Process(), f"the job was ended from outside, by {signal_name(number)}", place))
