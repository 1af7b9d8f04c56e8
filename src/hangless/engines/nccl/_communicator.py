"""A group's NCCL backend, with the two threads that make the calls into it which may never return."""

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

# For a launch that an abort has released to come back.
_LAUNCH_RETURN_TIMEOUT = 0.1


class Task:
    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run
        self.result: Any = None
        self.error: Exception | None = None
        self.is_over = threading.Event()


class _WorkerThread:
    """Started ahead of need: at exit, some versions of Python start no more threads."""

    def __init__(self, role: str) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self.thread = start_thread(f"nccl-{role}", self._serve)

    def submit(self, run: Callable[[], Any]) -> Task:
        self._tasks.put(task := Task(run))
        return task

    def stop(self) -> None:
        self._tasks.put(None)

    def _serve(self) -> None:
        while task := self._tasks.get():
            try:
                task.result = task.run()
            except Exception as error:
                task.error = error
            task.is_over.set()
            del task.run, task  # The call's tensors are not to be kept.


class Communicator:
    """Made at first need, and ended once."""

    def __init__(self, make: Callable[[], Nccl]) -> None:
        self._make = make
        self._creation_lock, self._state_lock = threading.RLock(), threading.RLock()
        self.nccl: Nccl | None = None
        self.device: int | None = None
        self.is_connected = False
        """Whether all ranks have connected on purpose, so that all know it."""
        self._workers: list[_WorkerThread] = []
        self._launch: Task | None = None
        self._ending: Task | None = None
        self._ended_at: float | None = None
        self._was_aborted = False

    def _start_workers(self) -> list[_WorkerThread]:
        with self._state_lock:
            if self._ended_at is not None:
                raise DistBackendError("hangless: the group has failed or been destroyed")
            if not self._workers:
                self._workers = [_WorkerThread("launcher"), _WorkerThread("closer")]
            return self._workers

    def get(self) -> Nccl:
        self._start_workers()
        with self._creation_lock:
            if self.nccl is None:
                self.nccl = self._make()
            return self.nccl

    def adopt(self, nccl: Nccl, device: int | None) -> None:
        self._start_workers()
        self.nccl, self.device, self.is_connected = nccl, device, True

    def submit_launch(self, run: Callable[[], Any]) -> Task:
        """For a call that may wait for the peers on the host, where nothing could interrupt it."""
        with self._state_lock:
            self._launch = self._start_workers()[0].submit(run)
            return self._launch

    def end(self, *, abort: bool, after: float = 0.0) -> None:
        """Returns at once. Aborts that run one after another can deadlock, so each has its own thread."""
        with self._state_lock:
            if self._ended_at is not None:
                return
            self._ended_at, self._was_aborted = time.monotonic() + after, abort
            if not self._workers:
                return
            launcher, closer = self._workers
            is_launching = self._launch is not None and not self._launch.is_over.is_set()
            closer.submit(lambda: time.sleep(after))
            ending = self._ending = closer.submit(self._abort if abort else self._shut_down)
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
        """Here, since the backend's destructor joins threads."""
        ending.is_over.wait()
        if was_launching:  # The connection may have been completed after the abort.
            self._abort()
        self.nccl = self._launch = None

    def await_end(self, timeout: float) -> bool:
        """Whether it has ended within that long of the request."""
        if self._ending is None or self._ended_at is None:
            return True
        deadline = self._ended_at + timeout
        if not self._ending.is_over.wait(_left_until(deadline)):
            return False
        # A thread that comes back from torch while the interpreter ends would crash the process.
        is_stranded = self._launch is not None and not self._launch.is_over.wait(_LAUNCH_RETURN_TIMEOUT)
        for worker in self._workers[is_stranded:]:
            worker.thread.join(_left_until(deadline))
        return True

    def has_ended(self) -> bool:
        return self._ending is None or self._ending.is_over.is_set()

    def why_stuck(self, timeout: float) -> str:
        what = "abort" if self._was_aborted else "shutdown"
        if _cuda.captures().ever:
            reason = "NCCL waits for every CUDA graph that captured the group; delete those graphs first"
        elif not self._was_aborted:
            return ""  # A shutdown waits for the host's other ranks, which may have more to do.
        else:
            reason = (
                "the likely reason is a live CUDA graph that captured the group, or a kernel that never ends"
            )
        return f"NCCL's {what} has not returned after {timeout:g} s, and is left running: {reason}"

    def close_after_fork(self) -> None:
        never_destroy(self.nccl)
        self._state_lock, self._workers, self._ending, self._ended_at = threading.RLock(), [], None, 0.0


def _left_until(deadline: float) -> float:
    return max(0.0, min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
