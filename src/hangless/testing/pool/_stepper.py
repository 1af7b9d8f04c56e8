"""Takes a pool's ranks through one step, and collects stacks and verdicts if some do not finish it."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from hangless.system.forks._forks import Process, readable
from hangless.testing._messages import (
    DUMP_SIGNAL,
    Control,
    Describe,
    Description,
    EarlyResult,
    FaultFired,
    PlantedFault,
    Probe,
    RankStatus,
    Result,
    Stack,
    Step,
)
from hangless.testing._stacks import is_harness_code
from hangless.testing.pool._channel import Channel
from hangless.testing.pool._finished import failures
from hangless.testing.processes._launch import Ranks
from hangless.testing.processes._program import output_file

# Seconds after one rank's trouble until the others are reported as unfinished. It is short, because they
# usually wait for that rank and will never finish.
_SETTLE_TIMEOUT = 0.25
# Seconds between two checks of whether the ranks that have not finished a step wait for those that have.
_CHECK_INTERVAL = 0.2
_STACK_TIMEOUT = 0.4  # Seconds until a rank that was asked for its stack is reported as not answering.
_VERDICT_TIMEOUT = 2.0  # Seconds after a group's own timeout until the step stops waiting for the verdict.
# Seconds until a rank's `EarlyResult` is used in place of its full report. It is long, because the rank is
# only formatting a traceback, which is slow but ends.
_REPORT_TIMEOUT = 20.0
_PROBE_TIMEOUT = 1.0  # Seconds until a `Probe` fails. It can be short, since that costs only a new pool.


class RankChannels:
    """The pool's end of the channels to one rank, and of the files that the rank writes."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.requests = Channel.create(folder / f"{rank}.requests")
        self.control = Channel.create(folder / f"{rank}.control")
        self.replies = Channel.create(folder / f"{rank}.replies")
        self.dump_file = folder / f"{rank}.dump"
        self.dump_file.touch()
        self.output_offset = 0  # How many bytes of the rank's output earlier steps have taken.

    def dumped_stack(self) -> str:
        """What faulthandler wrote, in the order of a traceback."""
        lines = self.dump_file.read_text(errors="replace").splitlines(keepends=True)
        return "".join(
            line for line in lines[::-1] if line.startswith("  File") and not is_harness_code(line)
        )

    def close(self) -> None:
        for channel in (self.requests, self.control, self.replies):
            channel.close()


class Stepper:
    """Sends a request to all ranks of a pool and records their replies in a `Step`. It uses no thread."""

    def __init__(self, ranks: Ranks, channels: list[RankChannels]) -> None:
        self._ranks = ranks
        self._channels = channels
        self._fired: set[PlantedFault] = set()
        self._extra_time = 0.0  # The seconds that planted faults have added to the present step's timeout.
        self._describes = 0  # The number of the latest `Describe`.
        self.lost: dict[int, PlantedFault] = {}  # The ranks that planted faults have killed or frozen.
        # Ranks that far outnumber the cores take longer to answer.
        self.timeout_scale = max(1.0, len(channels) / (4 * len(os.sched_getaffinity(0))))

    def run(self, request: object, timeout: float, what: str) -> Step:
        """Do one step, which verdicts call `what`. With a `request` of None, only wait for the replies."""
        step = self._send(request)
        if not self._await_end(step, timeout, what):
            step.timeout = timeout
        if not _all_done(step):
            self._collect_evidence(step)
        plants = (plant for status in step.statuses if status.result for plant in status.result.plants)
        step.unfired = [plant for plant in dict.fromkeys(plants) if plant not in self._fired]
        for status in step.all_statuses:
            status.output = self._take_output(status.rank)
            if status.exit_code is not None:  # If it crashed, faulthandler has written its stack.
                dumped = self._channels[status.rank].dumped_stack()
                if dumped:
                    status.stack = Stack("", dumped)
        return step

    def probe(self) -> bool:
        """Whether all ranks pass a barrier in time."""
        wait_timeout = _PROBE_TIMEOUT * self.timeout_scale
        step = self._send(Probe(wait_timeout))
        self._receive_until(step, wait_timeout, lambda: _has_ended(step))
        return step.all_are("passed")

    def _send(self, request: object) -> Step:
        step = Step([RankStatus(rank, lost_to=self.lost.get(rank)) for rank in range(len(self._channels))])
        if request is not None:
            for status in step.statuses:
                self._channels[status.rank].requests.send(request)
        return step

    def _await_end(self, step: Step, timeout: float, what: str) -> bool:
        """Wait until all ranks have finished or one has trouble. Returns False if the time ran out first.

        Meanwhile, a rank that waits for one that has finished gets its verdict.
        """
        began_at = time.monotonic()
        self._extra_time = 0.0
        finished: set[int] = set()  # As of the `Describe` that is under way, if there is one.
        while True:
            left = began_at + timeout + self._extra_time - time.monotonic()
            if self._receive_until(step, min(left, _CHECK_INTERVAL), lambda: _has_ended(step)):
                return True
            if time.monotonic() >= began_at + timeout + self._extra_time:
                return False
            if not finished:
                finished = self._ask_for_descriptions(step)
            elif all(status.states is not None for status in step.statuses):
                for rank, command in failures(step, finished, what):
                    self._channels[rank].control.send(command)
                finished = set()

    def _ask_for_descriptions(self, step: Step) -> set[int]:
        """If any ranks have finished, ask all to describe themselves. Returns those that have."""
        finished = {status.rank for status in step.statuses if status.is_done}
        if finished:
            self._describes += 1
            for status in step.statuses:
                status.states = None
                self._channels[status.rank].control.send(Describe(self._describes, status.is_done))
        return finished

    def _receive_until(self, step: Step, wait_timeout: float, is_finished: Callable[[], bool]) -> bool:
        """Record the ranks' messages until `is_finished()`. Returns False if the time ran out first."""
        deadline = time.monotonic() + wait_timeout
        while not is_finished():
            sources: dict[Channel | Process, RankStatus] = {}
            for status in step.statuses:
                if status.exit_code is None:
                    sources[self._channels[status.rank].replies] = status
                    sources[self._ranks.processes[status.rank]] = status
            ready = readable(sources, deadline)
            if not ready:
                return False
            for source in ready:
                for message in self._read(source, sources[source].rank):
                    if isinstance(message, FaultFired):
                        self._record_fault(sources[source], message)
                    elif not isinstance(message, Description):
                        _record(sources[source], message)
                    elif message.number == self._describes:
                        sources[source].states = message.states
        return True

    def _read(self, source: Channel | Process, rank: int) -> list[object]:
        """A rank's waiting messages, followed by its exit code if `source` is its process.

        The messages come first because one may explain the exit, as `FaultFired` does.
        """
        replies = self._channels[rank].replies
        messages = []
        while readable([replies], 0):
            messages += replies.read()
        return messages if isinstance(source, Channel) else [*messages, source.poll()]

    def _record_fault(self, status: RankStatus, fired: FaultFired) -> None:
        self._fired.add(fired.plant)
        if fired.delay:  # The wait for its verdict does not count toward the test's timeout.
            self._extra_time += fired.delay + _VERDICT_TIMEOUT * self.timeout_scale
        if fired.is_fatal:
            status.lost_to = fired.plant
            self.lost[status.rank] = fired.plant

    def _collect_evidence(self, step: Step) -> None:
        """Find out where the ranks are that have not finished the step, and wait for their reports."""

        def silent() -> list[RankStatus]:
            return [s for s in step.statuses if not (s.is_done or s.early_result or s.stack)]

        def reporting(may_hang: bool) -> bool:
            return any(
                s.early_result and s.early_result.may_hang == may_hang and not s.is_done
                for s in step.statuses
            )

        if step.timeout is None:
            self._receive_until(step, _SETTLE_TIMEOUT * self.timeout_scale, lambda: not silent())
        for status in silent():
            self._channels[status.rank].control.send(Control.STACK)
        self._receive_until(step, _STACK_TIMEOUT * self.timeout_scale, lambda: not silent())
        if step.timeout is not None:
            if any(status.stack and status.stack.in_collective for status in step.statuses):
                # A collective has the test's timeout too, but began later. Its verdict is worth the wait.
                wait_timeout = step.timeout + _VERDICT_TIMEOUT * self.timeout_scale
                self._receive_until(step, wait_timeout, lambda: _has_ended(step))
            self._dump_stacks_by_signal(silent())
        self._receive_until(step, _SETTLE_TIMEOUT * self.timeout_scale, lambda: not reporting(may_hang=True))
        self._receive_until(step, _REPORT_TIMEOUT, lambda: not reporting(may_hang=False))

    def _dump_stacks_by_signal(self, statuses: list[RankStatus]) -> None:
        """Get stacks from ranks that run no Python: they are stopped, or something holds the GIL."""
        for status in statuses:
            process = self._ranks.processes[status.rank]
            # The fork server may be waiting for a rank that is stuck in the kernel. That must cost only
            # this stack, and not the test's report.
            with contextlib.suppress(TimeoutError):
                # The dump is of the thread that takes the signal.
                process.send_signal(DUMP_SIGNAL, to_main_thread=True, timeout=_REPORT_TIMEOUT)
                process.send_signal(signal.SIGCONT, timeout=_REPORT_TIMEOUT)
        if statuses:
            time.sleep(_STACK_TIMEOUT * self.timeout_scale)  # A dump has no end mark to wait for.
        for status in statuses:
            remark = "  It did not answer: it was stopped, or holds the GIL.\n"
            status.stack = Stack("", remark + self._channels[status.rank].dumped_stack())

    def _take_output(self, rank: int) -> str:
        """What the rank has printed since the last step."""
        with output_file(self._ranks.folder, rank).open("rb") as file:
            file.seek(self._channels[rank].output_offset)
            data = file.read()
        self._channels[rank].output_offset += len(data)
        return data.decode(errors="replace")


def _record(status: RankStatus, message: object) -> None:
    """Put a message, or an exit code, into the rank's status, and note the time if it means trouble."""
    if isinstance(message, Stack):
        status.stack = message
        return
    if isinstance(message, Result):
        status.result = message
        if message.kind == "passed":
            return
    elif isinstance(message, EarlyResult):
        status.early_result = message
    elif isinstance(message, int):
        status.exit_code = message
    status.trouble_time = min(status.trouble_time or math.inf, time.monotonic())


def _all_done(step: Step) -> bool:
    return all(status.is_done for status in step.statuses)


def _has_ended(step: Step) -> bool:
    """Whether all ranks have finished, or any has trouble."""
    return _all_done(step) or any(status.trouble_time is not None for status in step.statuses)
