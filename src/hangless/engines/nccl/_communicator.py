"""A group's NCCL backend, with the two threads that make those calls into it which may never return.

The *launcher* makes launches that may connect the ranks. The *closer* aborts the backend or shuts it down,
which it must be able to do while the launcher is stuck.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from torch.distributed import DistBackendError

from hangless.compat import _cuda
from hangless.compat._backends import never_destroy
from hangless.compat._nccl import Nccl
from hangless.system._threads import start_thread

# How long a launch gets to return after the backend has ended. One that the abort has released needs only a
# moment. When this runs out, the launcher is taken to be stuck for good, and is not joined.
_LAUNCH_RETURN_TIMEOUT = 0.1


class Task:
    """A function for a worker thread to run, and its outcome.

    `concurrent.futures.Future` could hang here. Its `done` takes a lock, which the waiting thread holds at
    moments when Ctrl-C or a verdict can interrupt it, and `Communicator.end` must never block. A future also
    cannot let go of its result, which holds the call's tensors.
    """

    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run
        self.result: Any = None
        self.error: Exception | None = None
        self.is_over = threading.Event()


class _WorkerThread:
    """A daemon thread that runs tasks in order.

    `ThreadPoolExecutor` will not do: Python joins its threads at exit, so one that is stuck in NCCL would
    hang the process. It also refuses tasks at exit, which is when most groups are ended.
    """

    def __init__(self, role: str) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self.thread = start_thread(f"nccl-{role}", self._run_tasks)

    def submit(self, run: Callable[[], Any]) -> Task:
        task = Task(run)
        self._tasks.put(task)
        return task

    def stop(self) -> None:
        """Ends the thread once it has run the tasks that it has."""
        self._tasks.put(None)

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            try:
                task.result = task.run()
            except Exception as error:
                task.error = error
            task.is_over.set()  # After the outcome, which the waiting thread reads next.
            del task.run, task  # Or they would keep the call's tensors alive until the next task.


class Communicator:
    """Owns a group's NCCL backend, which is created at first need and ended once."""

    def __init__(self, create: Callable[[], Nccl]) -> None:
        self._create = create
        # Held while the backend is created, which can block, so that only one is. `end` never takes it.
        self._creation_lock = threading.RLock()
        # Guards the workers and `_ended_at`, so that no launch is queued after the end. Held only briefly.
        self._state_lock = threading.RLock()
        self.nccl: Nccl | None = None
        self.device: int | None = None
        self.is_connected = False
        """Whether the ranks were connected explicitly, in which case every rank knows that they are."""
        self._workers: list[_WorkerThread] = []  # The launcher and the closer, once they are started.
        self._last_launch: Task | None = None
        self._ending: Task | None = None  # The abort or the shutdown.
        self._ended_at: float | None = None  # When that was to begin.
        self._was_aborted = False

    def _start_workers(self) -> list[_WorkerThread]:
        """Returns the launcher and the closer, and raises if the communicator has been ended.

        The closer is started long before it is needed: at exit, some versions of Python start no threads.
        """
        with self._state_lock:
            if self._ended_at is not None:
                raise DistBackendError("hangless: the group has failed or been destroyed")
            if not self._workers:
                self._workers = [_WorkerThread("launcher"), _WorkerThread("closer")]
            return self._workers

    def get(self) -> Nccl:
        """The backend, which the first call creates."""
        self._start_workers()
        with self._creation_lock:
            if self.nccl is None:
                self.nccl = self._create()
            return self.nccl

    def adopt(self, nccl: Nccl, device: int | None) -> None:
        """Takes over a connected backend that was split from another group's."""
        self._start_workers()
        self.nccl = nccl
        self.device = device
        self.is_connected = True

    def submit_launch(self, run: Callable[[], Any]) -> Task:
        """Has the launcher run something that may wait for the peers where nothing could interrupt it."""
        with self._state_lock:
            launcher, _ = self._start_workers()
            self._last_launch = launcher.submit(run)
            return self._last_launch

    def end(self, *, abort: bool, after: float = 0.0) -> None:
        """Has the backend aborted or shut down, `after` seconds from now. Returns at once.

        Aborts of several groups that run one after another can deadlock, so each group has its own closer.
        """
        with self._state_lock:
            if self._ended_at is not None:
                return
            self._ended_at = time.monotonic() + after
            self._was_aborted = abort
            if not self._workers:
                return
            launcher, closer = self._workers
            is_launching = self._last_launch is not None and not self._last_launch.is_over.is_set()
            closer.submit(lambda: time.sleep(after))
            ending = closer.submit(self._abort if abort else self._shut_down)
            self._ending = ending
            launcher.submit(lambda: self._drop_backend(ending, is_launching))
            for worker in self._workers:
                worker.stop()

    def _abort(self) -> None:
        if nccl := self.nccl:
            nccl.backend.abort()

    def _shut_down(self) -> None:
        if nccl := self.nccl:
            try:
                nccl.backend.shutdown()
            except RuntimeError:
                nccl.backend.abort()

    def _drop_backend(self, ending: Task, was_launching: bool) -> None:
        """The launcher's last task. It lets go of the backend here, because the destructor joins threads."""
        ending.is_over.wait()
        if was_launching:  # That launch may have completed its connection after the abort.
            self._abort()
        self.nccl = None
        self._last_launch = None

    def await_end(self, timeout: float) -> bool:
        """Waits for the end that `end` began, until `timeout` after its start. Returns whether it came."""
        if self._ending is None or self._ended_at is None:
            return True
        deadline = self._ended_at + timeout
        if not self._ending.is_over.wait(_seconds_until(deadline)):
            return False
        # Join the workers: one that comes back from torch while the interpreter ends would crash the process.
        workers = self._workers
        if self._last_launch is not None and not self._last_launch.is_over.wait(_LAUNCH_RETURN_TIMEOUT):
            workers = workers[1:]  # The launcher is stuck, so only the closer is worth waiting for.
        for worker in workers:
            worker.thread.join(_seconds_until(deadline))
        return True

    def has_ended(self) -> bool:
        """False only while an abort or a shutdown is in progress."""
        return self._ending is None or self._ending.is_over.is_set()

    def why_stuck(self, timeout: float) -> str:
        """The warning for an end that did not come within `timeout`, or "" if that is no cause for one."""
        action = "abort" if self._was_aborted else "shutdown"
        if _cuda.captures().begun:
            reason = "NCCL waits for every CUDA graph that captured the group; delete those graphs first"
        elif not self._was_aborted:
            return ""  # A shutdown waits for the host's other ranks, which may have more to do.
        else:
            reason = "look for a live CUDA graph that captured the group, or a kernel that never ends"
        return f"NCCL's {action} has not returned after {timeout:g} s, and is left running: {reason}"

    def close_after_fork(self) -> None:
        """Makes a forked child's copy look ended. The child has none of the backend's threads, or of ours."""
        never_destroy(self.nccl)
        self._state_lock = threading.RLock()  # One of the parent's threads may have held the old one.
        self._workers = []
        self._ending = None
        self._ended_at = 0.0


def _seconds_until(deadline: float) -> float:
    return max(0.0, min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
