"""The wrappers of torch's methods, which note what the Flight Recorder lacks.

Each passes its arguments, result and exception on unchanged. A collective goes only through `wait`, which
does nothing more: a thread's stack shows that it is in there.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat import _patches, _recorder, _work, _world
from hangless.compat._runtime import hide_from_compiler
from hangless.rank._errors import unwinding_error
from hangless.record import _layout as layout
from hangless.watch._errors import mark_seen, new_peer_error
from hangless.watch._group import WatchedGroup, on_collective_error, sampler
from hangless.watch._messages import Messages
from hangless.watch._open_call import OpenCall
from hangless.watch._readings import Request
from hangless.watch._waiting_threads import WAITING_CODE, How
from hangless.watch._warnings import harmlessly

GROUPS: weakref.WeakKeyDictionary[dist.ProcessGroup, WatchedGroup] = weakref.WeakKeyDictionary()
"""The watched groups of this process."""
_messages: dict[int, tuple[Messages, OpenCall, weakref.ref[Any]]] = {}
"""By the id of its handle, each message that has not been waited for. Every wait looks here."""


def _install(patch: _patches.Patch, wrapper: Callable[..., Any], *helpers: Callable[..., Any]) -> None:
    """`helpers` are those of the wrapper's functions that call the original too."""
    # For a subclass in Python, pybind11 would call the wrapper again from a frame with any other name.
    for function in (wrapper, *helpers):
        function.__code__ = function.__code__.replace(co_name=patch.target.rpartition(".")[2])
    hide_from_compiler(wrapper)
    patch.install(functools.wraps(patch.current())(wrapper))


@functools.cache
def install() -> None:
    """Wraps torch's methods, once. The wrappers stay for the life of the process."""
    _wrap_wait()
    _wrap_message(_patches.SEND, layout.SEND)
    _wrap_message(_patches.RECV, layout.RECV)
    _wrap_message(_patches.RECV_ANYSOURCE, layout.RECV)
    _wrap_monitored_barrier()
    _wrap_end(_patches.SHUTDOWN, "destroyed the group")
    _wrap_end(_patches.ABORT, "aborted the group")
    if _recorder.HAS_HOOK:
        _wrap_failed_call()


def _wrap_wait() -> None:
    original = _patches.WAIT.current()

    def wait(self: Any, *args: Any, **named: Any) -> Any:
        if _messages and id(self) in _messages:
            return wait_for_message(self, args, named)
        if args or named:
            return wait_with_timeout(self, args, named)
        try:
            return original(self)
        except RuntimeError as error:
            _on_wait_error(self, error)
            raise

    def wait_with_timeout(work: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        try:
            return original(work, *args, **named)
        except RuntimeError as error:
            if "operation timeout" in str(error):  # On NCCL, that may be the wait's own timeout.
                mark_seen(error)
            _on_wait_error(work, error)
            raise

    def wait_for_message(work: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        message = _messages.pop(id(work), None)
        if message is None:  # Another thread has just taken it.
            return original(work, *args, **named)
        messages, call, _ = message
        has_timeout = bool(args or named)
        messages.begin_wait(call, has_timeout=has_timeout)
        try:
            result = original(work, *args, **named)
        except BaseException as error:
            _on_message_error(messages, call, error, has_timeout=has_timeout)
            raise
        messages.finish(call, work)
        return result

    _install(_patches.WAIT, wait, wait_with_timeout)
    WAITING_CODE.update({wait.__code__: How.ON_HANDLE, wait_with_timeout.__code__: How.WITH_TIMEOUT})


def _on_wait_error(work: Any, error: RuntimeError) -> None:
    with harmlessly():
        if "gloo/transport" in str(error) and _work.is_message(work):
            mark_seen(error)  # Its group is not watched, or it would have a record.
        else:
            on_collective_error(error)


def _on_message_error(messages: Messages, call: OpenCall, error: BaseException, *, has_timeout: bool) -> None:
    with harmlessly():
        peer_error = new_peer_error(error)
        if peer_error and not (has_timeout and peer_error.is_timeout):
            messages.part.fail_and_await_verdict(call, peer_error)
        else:
            messages.abandon(call)


def _forget_message(id: int, _: object) -> None:
    """The program has dropped the handle, so nothing will ever show the message's end."""
    if message := _messages.pop(id, None):
        message[1].entry.finish(None)


def _wrap_message(patch: _patches.Patch, kind: int) -> None:
    original = patch.current()
    has_peer = patch is not _patches.RECV_ANYSOURCE

    def message(self: Any, *args: Any, **named: Any) -> Any:
        group = GROUPS.get(self)
        if group is None:
            return original(self, *args, **named)
        try:
            work = original(self, *args, **named)
        except RuntimeError as error:  # The connection may be closed already.
            if group.messages and (call := record(group, args, named)):
                _on_message_error(group.messages, call, error, has_timeout=False)
            raise
        if (call := record(group, args, named)) and group.messages:
            key = id(work)
            _messages[key] = group.messages, call, weakref.ref(work, functools.partial(_forget_message, key))
        return work

    def record(group: WatchedGroup, args: tuple[Any, ...], named: dict[str, Any]) -> OpenCall | None:
        """Records a message on Gloo. One on NCCL is only counted, since its recorder has the rest."""
        try:
            if named:
                args = (
                    *args,
                    *(named[key] for key in ("tensors", "dstRank", "srcRank", "tag") if key in named),
                )
            tensor: torch.Tensor = args[0][0]
            peer = int(args[1]) if has_peer else layout.NO_PEER  # Torch takes even a tensor.
            if group.messages and (tensor.is_cpu or not group.has_nccl):
                return group.messages.begin(kind, tensor, peer, int(args[-1]))
            group.nccl_messages[kind, peer] += 1
            return None
        except Exception:  # Torch has refused these arguments too, or takes forms that are unknown here.
            return None

    _install(patch, message)


def _wrap_monitored_barrier() -> None:
    original = _patches.GROUP_BARRIER.current()

    def monitored_barrier(self: Any, *args: Any, **named: Any) -> Any:
        begun = None
        with harmlessly():
            group = GROUPS.get(self)
            begun = group.begin_barrier() if group and group.messages else None
        if begun is None:
            return original(self, *args, **named)
        part, call = begun
        try:
            result = original(self, *args, **named)
        except BaseException as error:
            with harmlessly():
                if peer_error := new_peer_error(error):
                    part.fail_and_await_verdict(call, peer_error)
                part.end_collective(call, is_done=False)
            raise
        part.end_collective(call, is_done=True)
        return result

    _install(_patches.GROUP_BARRIER, monitored_barrier)


def _wrap_end(patch: _patches.Patch, how: str) -> None:
    original = patch.current()
    is_abort = patch is _patches.ABORT

    def end(self: Any, *args: Any, **named: Any) -> Any:
        group = GROUPS.get(self)
        # On Gloo an abort does nothing, so the group goes on unless torch is about to forget it.
        if group is None or (is_abort and not (group.has_nccl or _world.is_aborting_group())):
            return original(self, *args, **named)
        del GROUPS[self]
        error = unwinding_error()

        def leave() -> None:
            with harmlessly(group.job.context):
                group.leave(how, error, is_alone=not _world.is_destroying_all())

        # The rank stays watched while torch waits for its last calls. Otherwise it leaves first, since
        # NCCL may wait for the very ranks that wait for this one.
        if error or is_abort or not group.has_calls_on_streams:
            leave()
            return original(self, *args, **named)
        try:
            return original(self, *args, **named)
        finally:
            leave()

    _install(patch, end)


def _wrap_failed_call() -> None:
    original = _patches.DESCRIBE_FAILED_CALL.current()

    def describe_failed_call(*args: Any, **named: Any) -> Any:
        with harmlessly():
            error = sys.exc_info()[1]
            if GROUPS and error and _world.is_from_backend(error) and mark_seen(error):
                sampler().sample(Request(thread=str(threading.get_ident()), refused_at=time.time_ns()))
        return original(*args, **named)

    _install(_patches.DESCRIBE_FAILED_CALL, describe_failed_call)
