"""Completes the futures of asynchronous calls.

A callback may issue a collective and wait for it, so it runs neither on the engine's thread nor on
the watchdog: it runs on a thread that waits for the future, or else on one of a pool that grows
whenever all of its threads are busy.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from hangless.compat._runtime import fail_future, is_in_backward
from hangless.engines._interface import Op
from hangless.rank._call_sites import CallSite
from hangless.rank._context import RankContext
from hangless.record import _layout as layout
from hangless.record._snapshot import Site
from hangless.system._threads import start_thread

# A thread that finds this many others idle ends.
_MAX_IDLE_THREADS = 2
# After this, closing the job leaves behind the threads whose callbacks are still running.
_JOIN_TIMEOUT = 3.0
# After Ctrl-C, a main thread that can hear it gets this long to deal with it, before calls are aborted.
_INTERRUPT_DELAY = 0.05


class PromiseGroup(Protocol):
    """What a future needs of its call's group. `Group` describes the members."""

    hook: Promise | None
    context: RankContext
    completer: Completer

    def abort(self, reason: str, site: Site | None = None, *, interrupted: bool = False) -> None: ...
    def on_exception(self, error: BaseException) -> None: ...
    def error(self) -> Exception: ...


class Promise:
    """The duty to complete one call's future. Exactly one thread takes it on.

    The future must be torch's own, since DDP waits for it in C++, so `concurrent.futures` has no part here.
    """

    def __init__(
        self, op: Op, group: PromiseGroup, call_site: CallSite, get_result: Callable[[], Any]
    ) -> None:
        self.op = op
        self.group = group
        self.site = call_site.site
        self._source: torch.futures.Future[Any] = (
            _TypedFuture(self) if call_site.from_python else torch.futures.Future()
        )
        self._get_result: Callable[[], Any] | None = get_result
        self._claim = threading.Lock()
        """Never released: the one thread that acquires it completes the future."""
        self._claimed_by: int | None = None
        self._fulfilled = threading.Event()
        self._callback_thread = threading.get_ident()
        """The thread that added callbacks during a backward pass."""

    def future(self) -> torch.futures.Future[Any]:
        """The future to hand to the caller."""
        if isinstance(self._source, _TypedFuture):
            return self._source
        # To C++ an exception set from Python is a value, on which it crashes. This makes it an error.
        return self._source.then(lambda source: source.wait())

    def fulfil(self) -> None:
        """Completes the future and runs its callbacks, if no other thread has. The call must be over."""
        get_result = self._get_result
        if get_result is None or not self._claim.acquire(blocking=False):
            return
        self._claimed_by = threading.get_ident()
        source = self._source
        try:
            try:
                result = get_result()
            except Exception as error:
                fail_future(source, error)
            else:
                source.set_result(result)
        finally:
            self._get_result = None
            del self._source  # It refers to this promise, and holds the tensors.
            self.group.completer.discard(self)
            self._fulfilled.set()

    def wait(self) -> None:
        """Waits for the callbacks to end. Unlike a wait in C++, it hears Ctrl-C and shows in the ledger."""
        try:
            self.op.wait()
        except BaseException as error:
            self.group.on_exception(error)
            raise
        if self.group.context.forked:
            raise self.group.error()
        self.fulfil()
        if self._claimed_by != threading.get_ident():  # A callback must not wait for itself.
            self._fulfilled.wait()

    def hold_back_later_calls(self) -> None:
        """Makes the next call of this backward pass wait for the future's callbacks.

        A DDP hook's callbacks may issue collectives while backward issues the next bucket's. The two would
        race, and reach the group in a different order on each rank. Waiting gives the order that NCCL's
        futures give.
        """
        if is_in_backward():
            self._callback_thread = threading.get_ident()
            self.group.hook = self

    def let_callbacks_go_first(self) -> None:
        """The wait that `hold_back_later_calls` asked for. Other threads, such as a callback's, pass."""
        if self._callback_thread == threading.get_ident():
            self.group.hook = None
            self.wait()


class _TypedFuture(torch.futures.Future[Any]):
    """A future for Python code only. Its `wait` raises the CollectiveError itself."""

    def __init__(self, promise: Promise) -> None:
        super().__init__()
        self._promise = promise

    def wait(self) -> Any:
        if not self.done():
            self._promise.wait()
        return super().wait()

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future[Any]:
        self._promise.hold_back_later_calls()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._promise.hold_back_later_calls()
        super().add_done_callback(callback)


class Completer:
    """A job's pool of threads that fulfil the promises for which nobody waits.

    While a promise is pending, one thread is always idle. So a callback that blocks holds up no other. A
    `ThreadPoolExecutor` does not fit: engines wake the pool through a descriptor, without the GIL, and
    Python would join its threads at exit, however long a callback blocks.
    """

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        """An engine adds 1 for each call that ends and has a future. Each 1 wakes one thread."""
        self._promises: dict[Promise, None] = {}
        self._threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._closed = False
        self._lock = threading.RLock()
        """Guards the two sets of threads, and keeps two threads from taking one promise."""

    def promises(self) -> list[Promise]:
        """The promises that are neither fulfilled nor taken by the pool."""
        return list(self._promises)  # A copy, so no lock is needed.

    def is_idle(self, thread: threading.Thread) -> bool:
        """Whether this is a thread of the pool that has no callback to run, and none is ready for it."""
        return thread in self._idle and all(promise.op.state == layout.PENDING for promise in self.promises())

    def add(self, promise: Promise) -> None:
        """Sees to it that the promise is fulfilled once its call is over."""
        # First, so that the thread which the call's end wakes finds the promise.
        self._promises[promise] = None
        if not promise.op.notify():  # The call is over already.
            promise.fulfil()
            return
        with self._lock:
            self._keep_one_idle()

    def discard(self, promise: Promise) -> None:
        self._promises.pop(promise, None)

    def interrupt(self) -> None:
        """On Ctrl-C, aborts the groups of pending futures.

        A wait for a future happens in C++, and only the end of that future lets KeyboardInterrupt through.
        """
        promises = self.promises()
        if promises:
            time.sleep(_INTERRUPT_DELAY)
        for promise in promises:
            if promise.op.state == layout.PENDING:
                promise.group.abort("KeyboardInterrupt", promise.site, interrupted=True)

    def _keep_one_idle(self) -> None:
        """Starts a thread if none is idle. The caller holds the lock."""
        if not self._idle and self.fd >= 0:
            thread = start_thread("futures", self._serve, may_run_user_code=True)
            self._threads.add(thread)
            self._idle.add(thread)

    def _take(self, me: threading.Thread) -> Promise | None:
        """Takes a promise whose call is over, if there is one, for this thread of the pool."""
        with self._lock:
            promise = next((p for p in self.promises() if p.op.state != layout.PENDING), None)
            if promise:
                self.discard(promise)
                self._idle.discard(me)
                if self._promises:
                    self._keep_one_idle()
            return promise

    def _serve(self) -> None:
        me = threading.current_thread()
        while True:
            if not self._closed:
                os.eventfd_read(self.fd)
            promise = self._take(me)
            if promise:
                promise.fulfil()
            with self._lock:
                if self._closed:  # noqa: SIM108
                    should_exit = promise is None  # Every callback has been taken.
                else:
                    should_exit = len(self._idle - {me}) >= _MAX_IDLE_THREADS
                if should_exit:
                    self._idle.discard(me)
                    self._threads.discard(me)
                    self._close_if_unused()
                    return
                self._idle.add(me)
            del promise  # Or this thread would keep the group while it sleeps.

    def _close_if_unused(self) -> None:
        """Closes the descriptor once no thread can still read it. The caller holds the lock."""
        if self._closed and not self._threads:
            self.close_descriptor()

    def close(self) -> None:
        """Ends the pool. All calls are over by now, and their callbacks get some time to run."""
        with self._lock:
            self._closed = True
            threads = self._threads - {threading.current_thread()}
            os.eventfd_write(self.fd, len(threads) + 1)  # Wakes them all. The count must not be 0.
            self._close_if_unused()
        deadline = time.monotonic() + _JOIN_TIMEOUT
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def close_descriptor(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
