"""Takes a pool's ranks through one step, and gathers the evidence when they don't all come out of it."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from hangless.testing._messages import (
    DUMP_SIGNAL,
    Control,
    Fired,
    Plant,
    Probe,
    Raised,
    Result,
    Stack,
    Status,
    Step,
)
from hangless.testing._stacks import is_machinery
from hangless.testing.pool._channel import Channel
from hangless.testing.processes._forks import Process, readable
from hangless.testing.processes._launch import Ranks
from hangless.testing.processes._program import output_file

# All in seconds.
_GRACE = 0.25  # After one rank's trouble, for the others to end the step by themselves.
_STACK_LIMIT = 0.4
_VERDICT_LIMIT = 2.0
_REPORT_LIMIT = 20.0  # For a rank to render its failure.
_PROBE_LIMIT = 1.0  # Running out of it costs only a new pool.


class Link:
    """The pool's end of the channels to one rank."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.requests = Channel.create(folder / f"{rank}.requests")
        self.control = Channel.create(folder / f"{rank}.control")
        self.replies = Channel.create(folder / f"{rank}.replies")
        self.dump = folder / f"{rank}.dump"
        self.dump.touch()
        self.output_taken = 0

    def dumped_stack(self) -> str:
        """What faulthandler wrote, in the order of a traceback."""
        lines = self.dump.read_text(errors="replace").splitlines(keepends=True)
        return "".join(line for line in lines[::-1] if line.startswith("  File") and not is_machinery(line))

    def close(self) -> None:
        for channel in (self.requests, self.control, self.replies):
            channel.close()


class Stepper:
    def __init__(self, job: Ranks, links: list[Link]) -> None:
        self._job = job
        self._links = links
        self._fired: set[Plant] = set()
        self.lost: dict[int, Plant] = {}
        # Ranks that far outnumber the cores take longer to answer.
        self.scale = max(1.0, len(links) / (4 * len(os.sched_getaffinity(0))))

    def run(self, request: object, timeout: float) -> Step:
        step = self._send(request)
        if not self._listen(step, timeout, lambda: _all_done(step) or _any_trouble(step)):
            step.timeout = timeout
        if not _all_done(step):
            self._investigate(step)
        plants = (plant for status in step.statuses if status.result for plant in status.result.plants)
        step.unfired = [plant for plant in dict.fromkeys(plants) if plant not in self._fired]
        for status in step.everyone:
            status.output = self._take_output(status.rank)
            if status.exit_code is not None and (dumped := self._links[status.rank].dumped_stack()):
                status.stack = Stack("", dumped)
        return step

    def probe(self) -> bool:
        limit = _PROBE_LIMIT * self.scale
        step = self._send(Probe(limit))
        self._listen(step, limit, lambda: _all_done(step) or _any_trouble(step))
        return step.all_are("passed")

    def _send(self, request: object) -> Step:
        step = Step([Status(rank, lost_to=self.lost.get(rank)) for rank in range(len(self._links))])
        if request is not None:
            for status in step.statuses:
                self._links[status.rank].requests.send(request)
        return step

    def _listen(self, step: Step, limit: float, enough: Callable[[], bool]) -> bool:
        """Take in what the ranks say until it is `enough`, which is returned, or `limit` has passed."""
        deadline = time.monotonic() + limit
        is_the_test = step.timeout is None and not _any_trouble(step)
        while not enough():
            sources: dict[Channel | Process, Status] = {}
            for status in step.statuses:
                if status.exit_code is None:
                    sources[self._links[status.rank].replies] = status
                    sources[self._job.processes[status.rank]] = status
            ready = readable(sources, deadline)
            if not ready:
                return False
            for source in ready:
                for news in self._read(source, sources[source].rank):
                    if not isinstance(news, Fired):
                        _note(sources[source], news)
                        continue
                    self._note_fault(sources[source], news)
                    if news.delay and is_the_test:  # The wait for the verdict is not the test's doing.
                        deadline += news.delay + _VERDICT_LIMIT * self.scale
        return True

    def _read(self, source: Channel | Process, rank: int) -> list[object]:
        """A rank's last words come before its end, since they may explain it."""
        replies, news = self._links[rank].replies, []
        while readable([replies], 0):
            news += replies.read()
        return news if isinstance(source, Channel) else [*news, source.poll()]

    def _note_fault(self, status: Status, fired: Fired) -> None:
        self._fired.add(fired.plant)
        if fired.is_fatal:
            status.lost_to = self.lost[status.rank] = fired.plant

    def _investigate(self, step: Step) -> None:
        """Find out where the ranks are that have not ended the step."""

        def silent() -> list[Status]:
            return [s for s in step.statuses if not (s.is_done or s.raised or s.stack)]

        def reporting(may_hang: bool) -> bool:
            return any(s.raised and s.raised.may_hang == may_hang and not s.is_done for s in step.statuses)

        if step.timeout is None:
            self._listen(step, _GRACE * self.scale, lambda: not silent())
        for status in silent():
            self._links[status.rank].control.send(Control.STACK)
        self._listen(step, _STACK_LIMIT * self.scale, lambda: not silent())
        if step.timeout is not None:
            if any(status.stack and status.stack.in_collective for status in step.statuses):
                # A collective has the test's timeout too, but began later. Its verdict is worth the wait.
                limit = step.timeout + _VERDICT_LIMIT * self.scale
                self._listen(step, limit, lambda: _all_done(step) or _any_trouble(step))
            self._dump(silent())
        self._listen(step, _GRACE * self.scale, lambda: not reporting(may_hang=True))
        self._listen(step, _REPORT_LIMIT, lambda: not reporting(may_hang=False))

    def _dump(self, statuses: list[Status]) -> None:
        """Get stacks from ranks that run no Python: they are stopped, or something holds the GIL."""
        for status in statuses:
            process = self._job.processes[status.rank]
            process.send_signal(DUMP_SIGNAL, to_main_thread=True)  # The dump is of the thread that takes it.
            process.send_signal(signal.SIGCONT)
        if statuses:
            time.sleep(_STACK_LIMIT * self.scale)  # A dump has no end mark to wait for.
        for status in statuses:
            remark = "  It did not answer: it was stopped, or holds the GIL.\n"
            status.stack = Stack("", remark + self._links[status.rank].dumped_stack())

    def _take_output(self, rank: int) -> str:
        with output_file(self._job.folder, rank).open("rb") as file:
            file.seek(self._links[rank].output_taken)
            data = file.read()
        self._links[rank].output_taken += len(data)
        return data.decode(errors="replace")


def _note(status: Status, news: object) -> None:
    if isinstance(news, Stack):
        status.stack = news
        return
    if isinstance(news, Result):
        status.result = news
        if news.kind == "passed":
            return
    elif isinstance(news, Raised):
        status.raised = news
    elif isinstance(news, int):
        status.exit_code = news
    status.trouble_time = min(status.trouble_time or math.inf, time.monotonic())


def _all_done(step: Step) -> bool:
    return all(status.is_done for status in step.statuses)


def _any_trouble(step: Step) -> bool:
    return any(status.trouble_time is not None for status in step.statuses)
