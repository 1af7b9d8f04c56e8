"""Copies a snapshot's CUDA tensors to the host, mostly while the next step runs.

An optimizer's parameters and state do not change until its next `step`. So they are copied on a side stream,
and only that `step` waits for the copy. All other tensors, such as BatchNorm's buffers, may change at once,
and are copied on the program's own stream.

A program may break that assumption: it may write to a parameter earlier, or replay its optimizer's step from
a CUDA graph, which runs no hook. That snapshot is then dropped, and later ones use the program's stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hangless.compat._copies import copy_all, writes_to
from hangless.recovery.state._shards import is_dtensor


@dataclass
class CudaCopy:
    """One snapshot's copy from one GPU."""

    sources: Sequence[torch.Tensor]
    """Kept, so that the allocator does not give their memory to another tensor during the copy."""
    begun: Any
    queued: Any
    """The event after the copies on the program's stream."""
    done: Any
    watched: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    """The tensors that the side stream copies, and how often each had been written to."""
    awaited: Any = None
    """The event at which the program's stream began to wait for the side stream."""
    is_valid: bool = True

    @property
    def cost(self) -> float:
        """The seconds for which it held up the program's stream. The copy must be done."""
        waited = max(0.0, self.awaited.elapsed_time(self.done)) if self.awaited else 0.0
        return float(self.begun.elapsed_time(self.queued) + waited) / 1000

    def is_done(self) -> bool:
        return bool(self.done.query() and (self.awaited is None or self.awaited.query()))


def _event_on(stream: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return local


class CudaCopier:
    """Makes the copies of one loop."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._streams: dict[torch.device, Any] = {}
        self._overlapping: list[CudaCopy] = []
        """The copies that no stream of the program waits for yet."""
        self._may_overlap = True
        self._has_stepped = False
        self._stepped_in_last_step = False
        self._hooks: list[Any] = []

    def begin(self, places: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> list[CudaCopy]:
        """Queues the copies of these CUDA tensors."""
        if not self._hooks:  # Only now, so that an optimizer on the CPU pays nothing.
            self._hooks = [each.register_step_pre_hook(self._before_update) for each in self._optimizers]
        unchanging = self._optimized() if self._may_overlap and self._stepped_in_last_step else {}
        pairs_by_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for place, source in zip(places, sources, strict=True):
            pairs_by_device.setdefault(source.device, []).append((place, source))
        return [self._begin_on(device, pairs, unchanging) for device, pairs in pairs_by_device.items()]

    def _optimized(self) -> dict[int, torch.Tensor]:
        """The optimizers' parameters and state, by the address of their data."""
        tensors = []
        for optimizer in self._optimizers:
            tensors += [parameter for group in optimizer.param_groups for parameter in group["params"]]
            tensors += [value for state in optimizer.state.values() for value in state.values()]
        with torch.no_grad():
            dense = (each for each in tensors if isinstance(each, torch.Tensor) and not each.is_sparse)
            return {_local(each).data_ptr(): each for each in dense}

    def _begin_on(
        self,
        device: torch.device,
        pairs: list[tuple[torch.Tensor, torch.Tensor]],
        unchanging: dict[int, torch.Tensor],
    ) -> CudaCopy:
        own = torch.cuda.current_stream(device)
        now = [pair for pair in pairs if pair[1].data_ptr() not in unchanging]
        later = [pair for pair in pairs if pair[1].data_ptr() in unchanging]
        begun = _event_on(own)
        _queue(now)
        queued = _event_on(own)
        copy = CudaCopy([source for _, source in pairs], begun, queued, done=queued)
        if later:
            side = self._streams[device] = self._streams.get(device) or torch.cuda.Stream(device)
            side.wait_event(queued)
            with torch.cuda.stream(side):
                _queue(later)
            copy.done = _event_on(side)
            originals = [unchanging[source.data_ptr()] for _, source in later]
            copy.watched = [(tensor, writes_to(tensor)) for tensor in originals]
            self._overlapping.append(copy)
        return copy

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_update(self, *_: object) -> None:
        """The optimizers' hook. It makes the program's stream wait for the copies."""
        if torch.cuda.is_current_stream_capturing():
            self._may_overlap = False
            return
        self._has_stepped = True
        for copy in self._overlapping:
            if any(writes_to(tensor) != count for tensor, count in copy.watched):
                copy.is_valid = False
                self._may_overlap = False
            stream = torch.cuda.current_stream(copy.sources[0].device)
            copy.awaited = _event_on(stream)
            stream.wait_event(copy.done)
        self._overlapping.clear()

    def on_step_ended(self) -> None:
        """Drops a copy that no optimizer has waited for. Something else may have changed its tensors."""
        for copy in self._overlapping:
            copy.is_valid = False
        self._overlapping.clear()
        self._stepped_in_last_step = self._has_stepped
        self._has_stepped = False

    def stop_overlapping(self) -> None:
        """For the last snapshot, after which no optimizer will step."""
        self._may_overlap = False

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _queue(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    copy_all([place for place, _ in pairs], [source for _, source in pairs], non_blocking=True)
