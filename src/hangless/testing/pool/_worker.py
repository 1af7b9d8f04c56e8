"""The inside of a rank in a pool: takes the pool's requests and hands them to a test framework."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from hangless._options import MAX_SECONDS
from hangless.record._open_files import grace_without_ledger
from hangless.system._threads import start_thread
from hangless.testing._messages import (
    DUMP_SIGNAL,
    INTERRUPT_SIGNAL,
    Control,
    Describe,
    Description,
    EarlyResult,
    FailGroups,
    FaultFired,
    PlantedFault,
    Probe,
    Result,
    Stack,
    Stop,
    failure_result,
)
from hangless.testing._stacks import take_stacks
from hangless.testing._this_process import flush_output, register_worker
from hangless.testing.pool._channel import Channel
from hangless.testing.pool._groups import RankGroups
from hangless.testing.processes._coverage import save_coverage


class Worker:
    """A rank's end of the channels to its pool. Creating it creates the default group.

    The main thread runs the tests. A second thread serves the pool's commands.
    """

    def __init__(self, rank: int, world_size: int, init_method: str, backend: str, folder: Path) -> None:
        register_worker(self)
        self.rank = rank
        # Set by the test framework, to tear down its fixtures before the exit.
        self.tear_down: Callable[[], None] = lambda: None
        # Each planted fault, with the function that removes it.
        self.plants: dict[PlantedFault, Callable[[], None]] = {}
        self._pid = os.getpid()
        self._requests = Channel(folder / f"{rank}.requests")
        self._replies = Channel(folder / f"{rank}.replies")
        self._unread_requests: deque[object] = deque()
        # Guards `_replies`, to which both threads and any thread that fires a planted fault write.
        self._send_lock = threading.Lock()
        self._interruptible = False

        self._dump = os.open(folder / f"{rank}.dump", os.O_WRONLY | os.O_APPEND)
        self.dump_on_faults()
        signal.signal(INTERRUPT_SIGNAL, self._interrupt)
        try:
            self.groups = RankGroups(backend, rank, world_size, init_method)
        except Exception as error:
            self._send(failure_result(error))
            self._requests.read()  # Wait to be stopped: an exit would be reported in place of the error.
            os._exit(1)
        control = Channel(folder / f"{rank}.control")
        start_thread("harness", self._serve_control, control)

    def dump_on_faults(self) -> None:
        """Have a crash, or `DUMP_SIGNAL`, write the stack to the file that the pool reads."""
        # One thread only: dumping others from a signal handler crashes if they come and go.
        faulthandler.enable(self._dump, all_threads=False)
        faulthandler.register(DUMP_SIGNAL, self._dump, all_threads=False)

    def next_request(self) -> object:
        """Wait for the next request for the test framework. `Stop` and `Probe` are served here."""
        while True:
            while not self._unread_requests:
                # A pool between two tests is not an idle job. This kind of grace lengthens no peer's timeout.
                with grace_without_ledger(MAX_SECONDS):
                    self._unread_requests.extend(self._requests.read())
            request = self._unread_requests.popleft()
            if isinstance(request, Stop):
                self._stop(request.clean)
            elif isinstance(request, Probe):
                self.reply(self._probe(request.timeout))
            else:
                return request

    def reply(self, result: Result) -> None:
        """End this rank's step."""
        result.health = self.groups.health()
        self._send(result)

    def send_early_result(self, result: Result, *, may_hang: bool = False) -> None:
        """Tell the pool that the step will not pass, before the full result is ready.

        `may_hang` says that more of the user's code runs first. Only then may the pool's abort interrupt it.
        """
        self._interruptible = may_hang
        self.remove_plants()  # One that fired during the teardown would take this rank's failure with it.
        self._send(EarlyResult(result, may_hang))

    def send_fault_fired(self, fired: FaultFired) -> None:
        """Tell the pool that a planted fault is about to happen, so that it is not taken for a crash."""
        if fired.is_fatal:
            save_coverage()
        self._send(fired)

    def remove_plants(self) -> tuple[PlantedFault, ...]:
        """Remove the planted faults. Returns all that were planted since the last call, fired or not."""
        plants, self.plants = self.plants, {}
        for remove in plants.values():
            remove()
        return tuple(plants)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Within this block, the pool's abort raises KeyboardInterrupt, so that fixtures get torn down."""
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def _interrupt(self, *_: object) -> None:
        if self._interruptible:
            raise KeyboardInterrupt

    def _probe(self, timeout: float) -> Result:
        try:
            self.groups.probe(timeout)
        except Exception:
            return Result("failed")
        save_coverage()
        return Result()

    def _send(self, message: object) -> None:
        if os.getpid() != self._pid:  # The test forked, and its child has run off the end.
            os._exit(0 if isinstance(message, Result) and message.kind == "passed" else 1)
        flush_output()
        with self._send_lock:
            self._replies.send(message)

    def _serve_control(self, control: Channel) -> None:
        """The control thread: sends stacks and aborts the test, even while the main thread is stuck."""
        while True:
            for command in control.read():
                with contextlib.suppress(Exception):  # The main thread may be destroying what we look at.
                    if command is Control.STACK:
                        self._send(Stack(*take_stacks(), self.groups.is_in_collective()))
                    elif isinstance(command, Describe):
                        self._describe(command)
                    elif isinstance(command, FailGroups):
                        self.groups.fail(command)
                    else:
                        self.groups.abort()
                if command is Control.ABORT:
                    signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def _describe(self, command: Describe) -> None:
        states = []
        try:
            states = self.groups.describe(command.has_finished)
        finally:  # The pool asks again only once all ranks have replied.
            self._send(Description(command.number, states))

    def _stop(self, clean: bool) -> NoReturn:
        """Tear down the fixtures and exit. Coverage is saved first too, in case the teardown hangs."""
        self._interruptible = False
        try:
            self.remove_plants()
            save_coverage()
            try:
                self.tear_down()
            finally:
                save_coverage()
                if clean:
                    self.groups.destroy()
        finally:
            flush_output()
            os._exit(0 if clean else 1)  # Finalising the interpreter would wait for stuck stock groups.
