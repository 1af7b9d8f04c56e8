"""A stock group that is watched: its parts, from its creation to its end."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from msgspec.structs import replace

from hangless.compat import _recorder
from hangless.importers.flight_recorder._format import Entry
from hangless.rank._job import Job
from hangless.record import _layout as layout
from hangless.record._frames import sanitize
from hangless.record._snapshot import CUDA_PART, Membership
from hangless.watch._copied_calls import CopiedCalls, RecordedGroup
from hangless.watch._errors import PeerError, first_traceback, is_seen, new_peer_error
from hangless.watch._messages import Messages
from hangless.watch._open_call import OpenCall
from hangless.watch._part import Part
from hangless.watch._reader import next_group_id
from hangless.watch._readings import Request
from hangless.watch._sampler import Sampler
from hangless.watch._warnings import harmlessly

_BARRIERS_PART = "/monitored_barrier"
_MAX_TIMEOUT_NS = 2**62
# A creation that raises after this share of its timeout has timed out. The stores word that in many ways.
_MIN_SHARE_OF_TIMEOUT = 0.95


@functools.cache
def sampler() -> Sampler:
    """The process's sampler, which starts at its first use."""
    return Sampler()


def _after_fork() -> None:
    if sampler.cache_info().currsize:
        sampler().close_after_fork()
        sampler.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


def _nanoseconds(timeout: timedelta) -> int:
    return min(int(timeout.total_seconds() * 1e9), _MAX_TIMEOUT_NS) or _MAX_TIMEOUT_NS


def _timeout_of(
    group: weakref.ref[dist.ProcessGroup], device: str, at_creation: int, is_hook: bool, entry: Entry
) -> int:
    """The timeout of an entry's call. A hook goes on recording the first, whatever the program sets later."""
    recorded = _nanoseconds(timedelta(milliseconds=max(0, entry.timeout_ms)))
    if is_hook and recorded == at_creation and (alive := group()):
        with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend shows its options.
            return _nanoseconds(_recorder.timeout_of(alive, device))
    return recorded


def on_collective_error(error: BaseException) -> None:
    """If torch has raised this for a peer's fault, marks the call as failed and waits for its verdict."""
    if not sampler.cache_info().currsize:  # This is a forked child.
        return
    with harmlessly():
        peer_error = new_peer_error(error)
        if peer_error:
            thread = str(threading.get_ident())
            sampler().sample(Request(thread=thread, error=peer_error, trace=first_traceback(error)))
        elif is_seen(error):
            sampler().sample(Request())  # The sampler has found this error by itself, and may still be at it.
        sampler().await_verdicts(has_timed_out=bool(peer_error and peer_error.is_timeout))


class WatchedGroup:
    """One rank's view of one stock group. Making one records that the group's creation has begun."""

    def __init__(self, job: Job, membership: Membership, timeout: timedelta, *, waits_for_all: bool) -> None:
        """`waits_for_all` says that the creation is certain to wait for every member."""
        self.job = job
        self.messages: Messages | None = None
        """None unless Gloo serves the group."""
        self.has_nccl = False
        self.nccl_messages: Counter[tuple[int, int]] = Counter()
        """See `RecordedGroup.messages`."""
        self.on_end: Callable[[], None] | None = None
        """Set if the job ends with this group, and called after that."""
        self._membership = membership
        self._timeout = _nanoseconds(timeout)
        self._parts: list[Part] = []
        self._barriers: Part | None = None
        self._began_at = time.monotonic_ns()
        if on_collective_error not in job.error_handlers:
            job.error_handlers.append(on_collective_error)
        self._main = self._add_part(membership)
        self._creation = self._main.begin_collective(
            layout.CREATE, self._timeout, is_wait_certain=waits_for_all
        )

    def _add_part(self, membership: Membership) -> Part:
        part = Part(self.job, membership, sampler())
        self._parts.append(part)
        sampler().add(part)
        return part

    def _add_further_part(self, suffix: str) -> Part:
        whole = self._membership
        key, name = whole.key + suffix, whole.name + suffix
        return self._add_part(
            replace(whole, key=key, name=name, description=whole.title, issued=0, completed=0)
        )

    def on_created(self, group: dist.ProcessGroup, *, is_name_new: bool) -> None:
        """Begins to copy the group's calls. `is_name_new` says that no earlier group had torch's name."""
        main = self._main
        main.is_unreadable = True  # Until the end of this block.
        with harmlessly(self.job.context):
            names = _recorder.backend_names(group)
            if "gloo" in names.values():
                self.messages = Messages(main, self._timeout)
            devices = {_recorder.recorder_named(name): device for device, name in names.items()}
            parts = [self._copy_calls(group, *each, is_name_new=is_name_new) for each in devices.items()]
            if _recorder.share_one_count(list(devices)):
                main.shares_count_with = next(part for part in parts if part is not main)
            main.is_unreadable = False
        if self._creation:
            main.end_collective(self._creation, is_done=True)

    def _copy_calls(
        self, group: dist.ProcessGroup, recorder: _recorder.Recorder, device: str, *, is_name_new: bool
    ) -> Part:
        """Has the calls of one of the group's backends copied. Returns the part that they go to."""
        self.has_nccl |= recorder.is_on_streams
        part = self._add_further_part(CUDA_PART) if recorder.is_on_streams else self._main
        first_id = 0 if is_name_new else next_group_id(recorder)
        timeout = functools.partial(_timeout_of, weakref.ref(group), device, self._timeout, recorder.is_hook)
        recorded = RecordedGroup(group.group_name, first_id, timeout, self.nccl_messages)
        part.copied = CopiedCalls(
            part.context, part.supervised.index, sampler().reader_of(recorder), recorded
        )
        return part

    def on_creation_failed(self, error: BaseException) -> None:
        """Waits for the verdict if another rank may be to blame, and leaves the group."""
        text = sanitize(str(error).partition("\n")[0], 300)
        peer_error = new_peer_error(error)
        if isinstance(error, RuntimeError):
            if time.monotonic_ns() - self._began_at >= _MIN_SHARE_OF_TIMEOUT * self._timeout:
                peer_error = PeerError(text, is_timeout=True)
            elif isinstance(error, dist.DistNetworkError):  # The rank that serves the store may be gone.
                peer_error = PeerError(text, is_timeout=False)
        if self._creation and peer_error:
            self._main.fail_and_await_verdict(self._creation, peer_error)
        self.leave("failed to create the group", error, is_alone=False)

    def begin_barrier(self) -> tuple[Part, OpenCall] | None:
        """Records the start of a monitored barrier. Those are counted apart, since no recorder has them."""
        if self._main.is_stopped:
            return None
        part = self._barriers = self._barriers or self._add_further_part(_BARRIERS_PART)
        call = part.begin_collective(layout.BARRIER, self._timeout, is_wait_certain=False)
        return (part, call) if call else None

    @property
    def has_calls_on_streams(self) -> bool:
        """Whether an NCCL call is pending, for which torch will wait as it destroys the group."""
        if not self.has_nccl:
            return False
        sampler().sample_in_full()
        copied = [part.copied for part in self._parts if part.copied]
        return any(each.pending for each in copied if each.reader.recorder.is_on_streams)

    def leave(self, how: str, error: BaseException | None, *, is_alone: bool) -> None:
        """Notes that the rank leaves the group. `is_alone` says that its other groups go on."""
        if self.job.closed:
            return
        if self.on_end:
            self.job.leave(how, error)
            self.on_end()
            return
        if error:
            on_collective_error(error)
        departure = self.job.context.departure(how, error)
        # A reading would hold the program up, so the sampler does it, unless the job's end waits for that.
        is_deferred = not (error or self.job.ends_with_last_group)
        for part in self._parts:
            if is_deferred:
                part.departure = departure
            else:
                part.close(departure)
        if is_deferred and not is_alone:
            sampler().begin_full_sample()
