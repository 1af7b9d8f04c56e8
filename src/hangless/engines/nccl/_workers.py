"""The threads that make a communicator's calls into NCCL which may never return."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from hangless.system._threads import start_thread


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


class WorkerThread:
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
