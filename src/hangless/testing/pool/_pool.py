"""`Pool`: the caller's handle on ranks that share a default group and do each step of a test together."""

from __future__ import annotations

import contextlib
import importlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from hangless.system.forks._forks import readable
from hangless.testing._messages import (
    Control,
    GroupHealth,
    Step,
    Stop,
)
from hangless.testing._spec import Spec
from hangless.testing.pool._stepper import RankChannels, Stepper
from hangless.testing.processes._fork_server import fork_server
from hangless.testing.processes._launch import launch
from hangless.testing.processes._preload import preload

# Seconds until starting the ranks, or importing a test module in them, fails the test. The test's own timeout
# leaves both out, since imports can take minutes on a network disk.
LOAD_TIMEOUT = 300.0
# Seconds until ranks are killed that tear down after a failure. It is short, because a fixture may be waiting
# for a rank that is gone.
_ABORT_TIMEOUT = 2.0
# Seconds until ranks are killed that tear down after a pass, when nothing should hang.
_DESTROY_TIMEOUT = 10.0


def _serve(
    rank: int, world_size: int, init_method: str, backend: str, folder: Path, adapter: str, args: object
) -> None:
    """The function that each rank is launched with."""
    from hangless.testing.pool._worker import Worker  # It imports torch, so not in the caller.

    worker = Worker(rank, world_size, init_method, backend, folder)
    importlib.import_module(adapter).serve(worker, args)


class Pool:
    """A set of ranks that runs one test after another, until one leaves its groups changed.

    `adapter` names the module that connects a test framework. Each rank runs its `serve(worker, args)`, which
    replies once when it is ready and then once for each request.
    """

    def __init__(self, spec: Spec, adapter: str, args: object) -> None:
        preload("hangless.testing.pool._worker", adapter)
        if "hangless" in spec.backend:
            preload("hangless.c10d._create", "hangless.c10d._api")
        self.health = GroupHealth.UNTOUCHED
        self.is_closed = False
        with contextlib.ExitStack() as resources:
            folder = Path(tempfile.mkdtemp(prefix="pool-", dir=fork_server().folder))
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            self._channels = [
                resources.enter_context(contextlib.closing(RankChannels(folder, rank)))
                for rank in range(spec.world_size)
            ]
            self._ranks = resources.enter_context(
                launch(_serve, spec.world_size, spec.backend, folder, adapter, args)
            )
            self._resources = resources.pop_all()
        self._stepper = Stepper(self._ranks, self._channels)

    def is_usable(self) -> bool:
        """Whether the last step left the groups untouched, and all ranks still run."""
        if self.is_closed or self.health is not GroupHealth.UNTOUCHED:
            return False
        return not readable(self._ranks.processes, 0)

    def wait_until_ready(self) -> Step:
        """Wait for the first reply of a new pool's ranks."""
        return self.run(None, LOAD_TIMEOUT)

    def run(self, request: object, timeout: float, what: str = "importing the test") -> Step:
        """Do one step. It ends when all ranks have finished, or soon after the first of them has trouble.

        A rank that waits for another is told that the other has finished `what`.
        """
        with self._killed_if_interrupted():
            step = self._stepper.run(request, timeout, what)
        self.health = GroupHealth.BROKEN
        if step.all_are("passed", "skipped"):
            at_best = GroupHealth.CHANGED if self._stepper.lost else GroupHealth.UNTOUCHED
            self.health = max(at_best, *(status.result.health for status in step.statuses if status.result))
        return step

    def close_unless_reusable(self) -> None:
        """After a test, keep the pool only if it is usable and its ranks pass a barrier together."""
        if self.is_usable():
            with self._killed_if_interrupted():
                if self._stepper.probe():
                    return
            self.health = GroupHealth.BROKEN
        self.close()

    def close(self) -> None:
        """Let the ranks tear down their fixtures and exit, and kill those that do not in time."""
        if self.is_closed:
            return
        try:
            lost = self._stepper.lost
            survivors = [process for rank, process in enumerate(self._ranks.processes) if rank not in lost]
            clean = self.health is not GroupHealth.BROKEN and not lost and not readable(survivors, 0)
            for channels in self._channels:
                if not clean:
                    channels.control.send(Control.ABORT)
                channels.requests.send(Stop(clean))
            timeout = _DESTROY_TIMEOUT if clean else _ABORT_TIMEOUT
            deadline = time.monotonic() + timeout * self._stepper.timeout_scale
            for process in survivors:
                process.poll(deadline)
        finally:
            self._kill()

    def _kill(self) -> None:
        self.is_closed = True
        self._resources.close()

    @contextlib.contextmanager
    def _killed_if_interrupted(self) -> Iterator[None]:
        """Kill the ranks if the block raises, as on Ctrl-C: their replies would reach the wrong step."""
        try:
            yield
        except BaseException:
            self._kill()
            raise
