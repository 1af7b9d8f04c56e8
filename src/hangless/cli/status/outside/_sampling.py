"""Reads a rank several times, to tell whether it moves and whether it waits for other ranks."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple

from hangless.cli.status.outside import _stacks as stacks
from hangless.cli.status.outside._process import GLOO_THREAD, Process
from hangless.diagnosis import _text as text
from hangless.record._snapshot import Thread
from hangless.record._verdict import Word
from hangless.system import _procfs as procfs


class State(Word):
    """What a rank did while it was read."""

    MOVING = "moving"
    """Its stack changed, or Gloo worked for it."""
    WAITING = "waiting"
    """It stayed in one call that waits for other ranks."""
    STILL = "still"
    """It stayed in one place outside such calls."""
    STOPPED = "stopped"
    ENDED = "ended"
    NO_PYTHON = "no Python"
    """Its wrapper runs, with no Python process beneath it."""
    UNREAD = "unread"


@dataclass(frozen=True)
class RankReading:
    """What all samples of one rank show."""

    number: int
    pid: int | None
    state: State
    threads: tuple[Thread, ...] = ()
    """From the last sample that could be read. The main thread comes first."""
    call: str | None = None
    """The call in which it waits for other ranks."""
    awake: bool = False
    """Its main thread ran. With a stack that stays the same, it computes, polls, or goes round a loop."""
    communicates: bool = False
    """It got on with calls that involve other ranks."""
    failure: str | None = None
    """How it ended, if that is known and was not with status 0."""

    @property
    def stack(self) -> stacks.Stack:
        return self.threads[0].frames if self.threads else ()


class _Sample(NamedTuple):
    """A rank at one moment. The last two fields are counters of the kernel, which rise when threads run."""

    stopped: bool
    threads: list[Thread]
    main_thread_activity: tuple[int, float]
    gloo_activity: int


class Sampler:
    """Collects the samples of one rank."""

    def __init__(self, number: int, process: Process | None, py_spy: str) -> None:
        self._number = number
        self._process = process
        self._py_spy = py_spy
        self._samples: list[_Sample] = []
        self._has_ended = False

    def sample(self) -> None:
        process = self._process
        if process is None or not process.is_python:
            return
        status = procfs.status_of(process.pid)
        if status is None or status.started != process.status.started or status.state == procfs.ZOMBIE:
            self._has_ended = True
            return
        gloo_threads = [thread for thread, name in process.thread_names.items() if name == GLOO_THREAD]
        sample = _Sample(
            stopped=status.state in (procfs.STOPPED, procfs.TRACED),
            threads=stacks.read_threads(self._py_spy, process),
            main_thread_activity=(procfs.times_slept(process.pid, process.pid), status.processor_time),
            gloo_activity=sum(procfs.times_slept(process.pid, thread) for thread in gloo_threads),
        )
        self._samples.append(sample)

    def reading(self) -> RankReading:
        """What the samples so far show."""
        process = self._process
        if process is None:
            return RankReading(self._number, None, State.ENDED)
        if process.is_zombie or self._has_ended:
            return RankReading(self._number, process.pid, State.ENDED, failure=_failure(process))
        if not process.is_python:
            return RankReading(self._number, process.pid, State.NO_PYTHON)
        read = [sample.threads for sample in self._samples if sample.threads and sample.threads[0].frames]
        threads = tuple(read[-1]) if read else ()
        # A debugger or a profiler may stop a process for a moment, so one sample is not enough.
        if self._samples and all(sample.stopped for sample in self._samples):
            return RankReading(self._number, process.pid, State.STOPPED, threads)
        if len(read) < 2:
            return RankReading(self._number, process.pid, State.UNREAD, threads)
        return self._running(process, [each[0].frames for each in read], threads)

    def _running(
        self, process: Process, seen: list[stacks.Stack], threads: tuple[Thread, ...]
    ) -> RankReading:
        """The reading of a rank that is alive, and whose main thread had these stacks."""
        first = self._samples[0]
        last = self._samples[-1]
        awake = first.main_thread_activity != last.main_thread_activity
        # A fast loop may be in the same call at every sample. Gloo's threads sleep through a real wait.
        gloo_worked = first.gloo_activity != last.gloo_activity
        calls = [stacks.waiting_call(stack, process) for stack in seen]
        if gloo_worked or len({stacks.up_to_the_call(stack) for stack in seen}) > 1:
            # Gloo's threads would have shown such a call. NCCL's show nothing, so the stacks must do.
            communicates = gloo_worked or (stacks.uses_nccl(process) and any(calls))
            return RankReading(self._number, process.pid, State.MOVING, threads, None, awake, communicates)
        computes = calls[-1] == stacks.BACKWARD and awake and not stacks.uses_nccl(process)
        call = None if computes else calls[-1]
        state = State.WAITING if call else State.STILL
        return RankReading(self._number, process.pid, state, threads, call, awake)


def _failure(process: Process) -> str | None:
    """How the process ended, if it was a zombie when it was found and did not end well."""
    status = process.status.wait_status
    if os.WIFSIGNALED(status):
        return f"killed by {text.signal_name(os.WTERMSIG(status))}"
    return f"exit status {os.WEXITSTATUS(status)}" if status else None
