"""Torchrun's launcher, with a say in when a failure ends the other ranks."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Mapping
from typing import Any, Protocol

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from hangless.compat import _patches


class Supervisor(Protocol):
    def is_over(self, pids: Mapping[int, int]) -> bool:
        """Until then, no rank is ended or reaped. `pids` is by global rank."""

    def on_traceback(self, text: str) -> None:
        """Of a rank that did not print its own, as with `--run-path`."""

    def has_succeeded(self, will_restart: bool) -> bool:
        """Asked once all ranks are gone."""


def parser() -> argparse.ArgumentParser:
    return torchrun.get_args_parser()


def launch(arguments: argparse.Namespace, supervisor: Supervisor) -> int:
    """Returns the status to exit with."""

    class Agent(LocalElasticAgent):
        def _monitor_workers(self, worker_group: Any) -> RunResult:
            pids = {worker.global_rank: worker.id for worker in worker_group.workers}
            if not supervisor.is_over(pids):
                return RunResult(state=WorkerState.HEALTHY)
            result: RunResult = super()._monitor_workers(worker_group)
            if result.state is WorkerState.HEALTHY:
                return result
            for failure in result.failures.values() if arguments.run_path else ():
                if isinstance(message := failure.message, dict):
                    supervisor.on_traceback(message.get("extraInfo", {}).get("py_callstack", ""))
            if supervisor.has_succeeded(self._remaining_restarts > 0) and result.is_failed():
                return RunResult(state=WorkerState.SUCCEEDED, return_values=dict.fromkeys(pids))
            return result

    # It would name the first rank that it saw fail, which is usually a victim.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    _patches.ELASTIC_AGENT.install(Agent)
    try:
        torchrun.run(arguments)
    except ChildFailedError:
        return 1
    except SignalException as stop:
        return 128 + stop.sigval
    return 0
