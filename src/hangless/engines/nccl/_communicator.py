"""A group's NCCL backend, with the two threads that make those calls into it which may never return.

The *launcher* creates communicators, which nothing can interrupt. The *closer* aborts the backend or shuts it
down, which it must be able to do while the launcher is stuck.

An abort frees the communicator, so it must wait until no thread is inside NCCL. A thread that waits in there,
for a peer or for room on its stream, is first let out by revoking the communicator.
"""

from __future__ import annotations

import functools
import inspect
import threading
import time
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NoReturn

from torch.distributed import DistBackendError

from hangless.compat import _nccl
from hangless.compat._backends import never_destroy
from hangless.compat._nccl import Nccl
from hangless.engines.nccl._workers import Task, WorkerThread

# A thread that is still inside NCCL this long after the end began is taken to be waiting in there.
_LAUNCH_TIMEOUT = 0.05
# One that is still inside this long after a revoke is left behind, and the abort is put off until it leaves.
_RELEASE_TIMEOUT = 0.5
_INSIDE_CHECK_INTERVAL = 0.005
_ENDED = "hangless: the group has failed or been destroyed"

_communicators: weakref.WeakSet[Communicator] = weakref.WeakSet()


def is_inside_nccl(thread: int | None) -> bool:
    """Whether this thread is in a call of any group's backend."""
    return any(each.has_inside(thread) for each in list(_communicators))


class _EndedGroup:
    """Takes the stock group's place once nothing may enter NCCL any more."""

    def __getattr__(self, name: str) -> NoReturn:
        raise DistBackendError(_ENDED)


class Communicator:
    """Owns a group's NCCL backend, which is created at first need and ended once."""

    def __init__(self, create: Callable[[], Nccl]) -> None:
        self._create = create
        # Held while the backend is created, which can block, so that only one is. `end` never takes it.
        self._creation_lock = threading.RLock()
        # Guards the workers and `_ended_at`, so that no task is queued after the end. Held only briefly.
        self._state_lock = threading.RLock()
        self.nccl: Nccl | None = None
        self.group: Any = _EndedGroup()
        """The stock group around the backend. A thread may read it only once it has an entry in `inside`."""
        self.inside: dict[object, int] = {}
        """The calls of the backend that have not returned, each with its thread.

        It has no lock. A thread adds its entry and then reads `group`, while the end replaces `group` and
        then reads the entries. So either the thread is refused or the end sees it.
        """
        self.device: int | None = None
        self.created_on: dict[int, int] = {}
        """By device, the address of the communicator for all of the group's ranks. 0 if it is nonblocking."""
        self.is_connected = False
        """Whether the ranks were connected explicitly, in which case every rank knows that they are."""
        self.is_in_graphs = False
        """Whether a CUDA graph has captured any of its calls."""
        self._workers: list[WorkerThread] = []  # The launcher and the closer, once they are started.
        self._ending: Task | None = None  # The abort or the shutdown.
        self._ended_at: float | None = None  # When that was to begin.
        self._was_aborted = False
        self._is_nonblocking = False
        self._was_revoked = False
        self._is_abort_put_off = False
        _communicators.add(self)

    def _start_workers(self) -> list[WorkerThread]:
        """Returns the launcher and the closer, and raises if the communicator has been ended.

        The closer is started long before it is needed: at exit, some versions of Python start no threads.
        """
        with self._state_lock:
            if self._ended_at is not None:
                raise DistBackendError(_ENDED)
            if not self._workers:
                self._workers = [WorkerThread("launcher"), WorkerThread("closer")]
            return self._workers

    def get(self) -> Nccl:
        """The backend, which the first call creates."""
        self._start_workers()
        with self._creation_lock:
            if self.nccl is None:
                self._open(self._create())
            assert self.nccl
            return self.nccl

    def _open(self, nccl: Nccl) -> None:
        self._is_nonblocking = _nccl.is_nonblocking(nccl)
        with self._state_lock:
            self.nccl = nccl
            if self._ended_at is None:
                self.group = nccl.group

    def adopt(self, nccl: Nccl, device: int | None) -> None:
        """Takes over a connected backend that was split from another group's."""
        self._start_workers()
        self._open(nccl)
        self.device = device
        self.is_connected = True
        if device is not None:
            self.run_inside(self._note_created, nccl, device)

    def connect(self, device: int) -> None:
        """Connects the ranks explicitly. It blocks until they have all come."""
        nccl = self.get()
        _nccl.connect(nccl, device)
        self._note_created(nccl, device)
        self.is_connected = True

    def create_on(self, device: int) -> None:
        """Creates the communicator for all ranks, unless it exists. It blocks until they have all come."""
        if device not in self.created_on:
            nccl = self.get()
            _nccl.create_communicator(nccl, device)
            self._note_created(nccl, device)

    def _note_created(self, nccl: Nccl, device: int) -> None:
        # A nonblocking one may not be ready, and asking would wait for that with the GIL held.
        self.created_on[device] = 0 if self._is_nonblocking else _nccl.communicator_address(nccl, device)

    def call(self, run: Callable[[Any], Any]) -> Any:
        """Has `run` make a call on the stock group, on this thread. No abort frees the backend meanwhile."""
        key = object()
        try:
            self.inside[key] = get_ident()
            return run(self.group)
        finally:
            self.inside.pop(key, None)

    def has_inside(self, thread: int | None) -> bool:
        """Whether this thread is in a call of the backend."""
        return thread in list(self.inside.values())  # A copy, since other threads come and go.

    def run_inside(self, run: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """Like `call`, for a function that gets at the backend by itself."""

        def run_unless_ended(_: object) -> Any:
            self._start_workers()
            return run(*args, **named)

        return self.call(run_unless_ended)

    def attribute(self, name: str) -> Any:
        """An attribute of the backend. A method, such as `register_mem_pool`, counts as inside NCCL."""
        found = getattr(self.get().backend, name)
        return functools.partial(self.run_inside, found) if inspect.isroutine(found) else found

    def submit(self, run: Callable[[], Any]) -> Task:
        """Has the launcher run something that may wait for the peers where nothing could interrupt it."""
        with self._state_lock:
            launcher, _ = self._start_workers()
            return launcher.submit(lambda: self.run_inside(run))

    def end(self, *, abort: bool, after: float = 0.0) -> None:
        """Has the backend aborted or shut down, `after` seconds from now. Returns at once.

        Aborts of several groups that run one after another can deadlock, so each group has its own closer.
        """
        with self._state_lock:
            if self._ended_at is not None:
                return
            self._ended_at = time.monotonic() + after
            self._was_aborted = abort
            self.group = _EndedGroup()
            if not self._workers:
                return
            launcher, closer = self._workers
            closer.submit(lambda: time.sleep(after))
            ending = closer.submit(self._end_backend)
            self._ending = ending
            launcher.submit(lambda: self._drop_backend(ending))
            for worker in self._workers:
                worker.stop()

    def _end_backend(self) -> None:
        if not self._await_nobody_inside(_LAUNCH_TIMEOUT):
            self._was_aborted = True
            # A nonblocking communicator is made for an abort from another thread, and needs no revoke.
            if not self._is_nonblocking and not self._let_threads_out():
                self._is_abort_put_off = True
                return
        if self._was_aborted:
            self._abort()
        else:
            self._shut_down()

    def _let_threads_out(self) -> bool:
        """Returns whether all have left. The older backend's communicators for pairs are out of reach."""
        for address in list(self.created_on.values()):
            self._was_revoked |= _nccl.revoke(address)
        return self._await_nobody_inside(_RELEASE_TIMEOUT if self._was_revoked else 0.0)

    def _await_nobody_inside(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.inside:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_INSIDE_CHECK_INTERVAL)
        return True

    def _abort(self) -> None:
        if self._was_revoked and self.is_in_graphs:
            # After a revoke, an abort does not wait for the graphs, and they use the memory that it frees.
            never_destroy(self.nccl)
        elif nccl := self.nccl:
            nccl.backend.abort()

    def _shut_down(self) -> None:
        if nccl := self.nccl:
            try:
                nccl.backend.shutdown()
            except RuntimeError:
                nccl.backend.abort()

    def _drop_backend(self, ending: Task) -> None:
        """The launcher's last task. It lets go of the backend here, because the destructor joins threads."""
        ending.is_over.wait()
        if self._is_abort_put_off:
            self._await_nobody_inside(float("inf"))
            self._abort()
        self.nccl = None

    def await_end(self, timeout: float) -> bool:
        """Waits for the end that `end` began, until `timeout` after its start. Returns whether it came."""
        if self._ending is None or self._ended_at is None:
            return True
        deadline = self._ended_at + timeout
        if not self._ending.is_over.wait(_seconds_until(deadline)):
            return False
        # Join the workers: one that comes back from torch while the interpreter ends would crash the process.
        workers = self._workers
        if self.inside:
            workers = workers[1:]  # The launcher is stuck, or waits for a thread that is.
        for worker in workers:
            worker.thread.join(_seconds_until(deadline))
        return True

    def has_ended(self) -> bool:
        """False only while an abort or a shutdown is in progress."""
        return self._ending is None or self._ending.is_over.is_set()

    def why_stuck(self, timeout: float) -> str:
        """The warning for an end that did not come within `timeout`, or "" if that is no cause for one."""
        action = "abort" if self._was_aborted else "shutdown"
        if self.is_in_graphs:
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
        self.group = _EndedGroup()
        self._ending = None
        self._ended_at = 0.0


def _seconds_until(deadline: float) -> float:
    return max(0.0, min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
