"""Runs torchrun's launcher, but lets a supervisor decide when a failure ends the other ranks.

Left alone, torchrun kills all ranks as soon as one fails, before they can be told the verdict.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Protocol

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import MultiprocessContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from hangless.compat import _patches
from hangless.compat._rendezvous import Rendezvous, abandon_connection
from hangless.system._background import BackgroundTask

# While it waits for other hosts, the launcher looks this often for a signal that another thread has taken.
_SIGNAL_CHECK_INTERVAL = 0.1


class Supervisor(Protocol):
    """What the launcher consults each time it checks on the ranks of this host."""

    def join(self, rendezvous: Rendezvous, restarts_left: int) -> None:
        """Runs the rendezvous before an attempt, and has its outcome adopted."""

    def start_rank(
        self, args: Sequence[str], env: Mapping[str, str], stdout: IO[str] | None, stderr: IO[str] | None
    ) -> Any:
        """Starts a rank, and returns something like a `Popen`. None leaves that to torchrun."""

    def is_over(self, pids: Mapping[int, int], world_size: int) -> bool:
        """Whether torchrun may end and reap the ranks. `pids` is by global rank."""

    def await_news(self) -> bool:
        """Waits until `is_over` is worth asking again. False leaves the waiting to torchrun's own loop."""

    def has_given_up(self) -> bool:
        """Whether an attempt that is over has failed even if no rank has."""

    def may_interrupt(self) -> bool:
        """Whether torchrun may end an attempt that is not over, in order to start again with other hosts."""

    def on_interrupted(self) -> None:
        """Called once the ranks of such an attempt are gone."""

    def on_signal(self, number: int) -> None:
        """Called when the launcher has got a signal, before it passes that on to the ranks."""

    def on_traceback(self, text: str) -> None:
        """Takes the traceback of a rank that did not print its own, as with `--run-path`."""

    def has_succeeded(self, will_restart: bool) -> bool:
        """Whether the job counts as a success even if some ranks failed. It is asked once all are gone."""

    def forbids_restart(self) -> bool:
        """Whether a failed attempt is the last, even with restarts left. It follows `has_succeeded`."""


def parser() -> argparse.ArgumentParser:
    return torchrun.get_args_parser()


def _await_store(request: Callable[[], Any], abandon: Callable[[], None]) -> Any:
    """Keeps a request off the main thread, which would handle no signal meanwhile, and returns its result.

    `abandon` is called if a signal ends the wait, and so leaves a thread inside the request.
    """
    if threading.current_thread() is not threading.main_thread():
        return request()
    try:
        task = BackgroundTask(lambda _: request())
        while task.is_running:
            task.pause(_SIGNAL_CHECK_INTERVAL)
    except BaseException:
        abandon()
        raise
    if task.error:
        raise task.error
    return task.result


def launch(arguments: argparse.Namespace, supervisor: Supervisor) -> int:
    """Runs torchrun with these arguments, and returns the status to exit with."""
    being_started: list[Any] = []

    class Agent(LocalElasticAgent):
        """Torchrun's agent, to which the ranks look healthy until the supervisor lets it act."""

        _joining: Rendezvous | None = None

        def _rendezvous(self, worker_group: Any) -> None:
            self._joining = self._joining or Rendezvous(arguments, worker_group, self._meet)
            supervisor.join(self._joining, self._remaining_restarts)
            self._store = worker_group.store

        def _meet(self, worker_group: Any) -> None:
            meet = super()._rendezvous
            _await_store(lambda: meet(worker_group), self._abandon)

        def _abandon(self) -> None:
            if self._joining:
                self._joining.abandon()

        def _assign_worker_ranks(self, store: Any, *args: Any, **named: Any) -> Any:
            if self._joining:
                self._joining.before_ranks_are_assigned(store)
            return super()._assign_worker_ranks(store, *args, **named)

        def _exit_barrier(self) -> None:
            if not (self._joining and self._joining.is_abandoned):
                _await_store(super()._exit_barrier, self._abandon)

        def _invoke_run(self, *args: Any, **named: Any) -> RunResult:
            try:
                return super()._invoke_run(*args, **named)
            except SignalException as stop:
                with contextlib.suppress(SignalException):  # A second signal cuts this short.
                    supervisor.on_signal(stop.sigval)
                raise

        def _start_workers(self, worker_group: Any) -> Any:
            being_started.clear()
            try:
                started = super()._start_workers(worker_group)
            except BaseException:  # Such as a signal. Torchrun knows of no rank until it has started all.
                for process in being_started:
                    process.send_signal(signal.SIGKILL)
                raise
            if isinstance(self._pcontext, MultiprocessContext):
                # With `--run-path`, a rank that has finished waits for this before it exits. Torchrun would
                # set it in its own check of the ranks, which the supervisor holds back until they exit.
                # It is set at once, since setting it never returns if a rank has died while waiting.
                self._pcontext._worker_finished_event.set()
            return started

        def _restart_workers(self, worker_group: Any) -> None:
            if worker_group.state is WorkerState.HEALTHY:  # Another host waits, perhaps after a failure.
                while not supervisor.may_interrupt():
                    time.sleep(worker_group.spec.monitor_interval)
                self._stop_workers(worker_group)
                supervisor.on_interrupted()
            super()._restart_workers(worker_group)

        def _monitor_workers(self, worker_group: Any) -> RunResult:
            pids = {worker.global_rank: worker.id for worker in worker_group.workers}
            while not supervisor.is_over(pids, worker_group.workers[0].world_size):
                if not supervisor.await_news():
                    return RunResult(state=WorkerState.HEALTHY)
            result: RunResult
            if supervisor.has_given_up():
                self._stop_workers(worker_group)
                first = worker_group.workers[0]  # Torchrun needs some rank to have failed.
                failure = ProcessFailure(first.local_rank, first.id, exitcode=1, error_file="")
                result = RunResult(state=WorkerState.FAILED, failures={first.global_rank: failure})
            else:
                result = super()._monitor_workers(worker_group)
            if result.state is WorkerState.HEALTHY:
                return result
            if arguments.run_path:
                for failure in result.failures.values():
                    message = failure.message
                    if isinstance(message, dict):
                        supervisor.on_traceback(message.get("extraInfo", {}).get("py_callstack", ""))
            will_restart = self._remaining_restarts > 0
            if supervisor.has_succeeded(will_restart) and result.is_failed():
                return RunResult(state=WorkerState.SUCCEEDED, return_values=dict.fromkeys(pids))
            if supervisor.forbids_restart():
                self._remaining_restarts = 0
            return result

    start_cold = _patches.START_RANK.current()

    def start_rank(handler: Any, args: Sequence[str], env: Mapping[str, str]) -> Any:
        warm = supervisor.start_rank(args, env, handler._stdout, handler._stderr)
        being_started.append(warm or start_cold(handler, args, env))
        return being_started[-1]

    make_handler = _patches.RENDEZVOUS_HANDLER.current()

    def await_handler(params: Any) -> Any:
        return _await_store(lambda: make_handler(params), abandon_connection)

    # This logger would name the first rank that it saw fail, which is usually a victim.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    _patches.ELASTIC_AGENT.install(Agent)
    _patches.START_RANK.install(start_rank)
    _patches.RENDEZVOUS_HANDLER.install(await_handler)
    try:
        torchrun.run(arguments)
    except ChildFailedError:
        return 1
    except SignalException as stop:
        return 128 + stop.sigval  # As a shell reports a signal.
    except SystemExit as stop:  # The command's own handler of SIGTERM, until torchrun first starts ranks.
        if not isinstance(stop.code, int):
            raise
        return stop.code
    return 0
