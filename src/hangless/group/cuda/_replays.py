"""Records the calls of a CUDA graph each time that it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from hangless.compat import _cuda, _graphs
from hangless.compat._runtime import hide_from_compiler
from hangless.engines.nccl._call import CudaCallInfo, StreamCall
from hangless.group.cuda._group import CudaGroup
from hangless.record._layout import FAILED


class _Captured(NamedTuple):
    """What one group has in a graph."""

    device: int
    timeout_ns: Callable[[], int]
    """The group's timeout as it is at the moment."""
    collectives: list[CudaCallInfo]


class _Replayer:
    """Replays one graph. For each of its groups, that is one call, which ends when the whole graph does.

    The call is the group's last collective in the graph. The others are counted and digested too, so that
    ranks which replay different graphs are found out.
    """

    def __init__(self) -> None:
        self.groups: dict[CudaGroup, _Captured] = {}

    def __call__(self, replay: Callable[[], Any]) -> None:
        if _cuda.is_capturing():  # The graph becomes a part of another.
            for group in self.groups:
                group.note_unseen_calls()
            replay()
            return
        for group in self.groups:
            if group.comm.stopped:  # The graph would run on a communicator that is gone.
                raise group.supervised.error()
        for group, captured in self.groups.items():
            if captured.collectives:
                replay = partial(_replay_as_call, group, captured, replay)
        replay()


def _replay_as_call(group: CudaGroup, captured: _Captured, replay: Callable[[], Any]) -> None:
    site = group.context.sites.nearest.here().number
    call = StreamCall(group.comm, captured.collectives[-1], site, captured.timeout_ns())
    call.earlier = tuple(captured.collectives[:-1])
    try:
        group.comm.launch_graph(call, captured.device, replay)
    except BaseException as error:
        group.supervised.on_exception(error)
        raise
    if call.state == FAILED:
        raise group.supervised.error()
    if group.context.had_verdict:
        group.async_errors.start_afresh()


def note_captured(
    group: CudaGroup, calls: Iterable[StreamCall], device: int, timeout_ns: Callable[[], int]
) -> None:
    """Notes calls that have gone into the graph which the current stream is capturing."""
    replayer = _graphs.captures().replayer(_Replayer)
    if replayer is None:
        group.note_unseen_calls()
        return
    captured = replayer.groups.setdefault(group, _Captured(device, timeout_ns, []))
    if len(replayer.groups) > 1:  # No record shows which group's call the graph has come to.
        for each in replayer.groups:
            each.note_unseen_calls()
    for call in calls:
        if call.is_message:
            # Its record would be pending until the graph ends, and so show a wait that may long be over.
            group.note_unseen_calls()
        else:
            captured.collectives.append(call.info)


hide_from_compiler(_Replayer, _replay_as_call)
