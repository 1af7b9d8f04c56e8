"""Copies a snapshot's CUDA tensors to the host, mostly while the next step runs.

Large tensors seldom change before an optimizer's next `step`. So they are copied on a side stream, and only
that `step` waits for the copy. Small ones, such as BatchNorm's buffers, are copied on the program's stream.

A program may write to a large tensor earlier, and in ways that torch does not count: through `.data`, or from
a CUDA graph. So the program's stream takes checksums first, and the side stream takes them of what it copies.
If they differ, that snapshot is dropped, and later ones use only the program's stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hangless.compat._copies import copy_all

# The bytes from which a tensor is large.
_LARGE = 2**20
# Large tensors pass through a buffer of 64 MiB on the GPU. A checksum is the sum of one row's 64-bit words.
_ROWS = 1024
# It is odd, so that the same change to each word of a row cannot add up to zero.
_ROW_WORDS = 8191

_Pair = tuple[torch.Tensor, torch.Tensor]
"""A place in the slot, and the tensor that belongs there."""


@dataclass
class CudaCopy:
    """One snapshot's copy from one GPU. Its fields of type `Any` are events."""

    pairs: Sequence[_Pair]
    """Kept, so that the allocator does not give their memory to another tensor during the copy."""
    since: Any
    """Where the program's stream began the steps before this snapshot."""
    begun: Any
    """Where it had done those steps."""
    queued: Any
    """Where it was free for the next step."""
    done: Any
    awaited: Any = None
    """Where an optimizer's stream began to wait for `done`."""
    checksums: tuple[torch.Tensor, torch.Tensor] | None = None
    """Of the large tensors as they were, and as they were copied. None if the side stream has no part."""
    is_complete: bool = True

    def is_done(self) -> bool:
        """The other methods may be called only once this is true."""
        events = (self.done, self.since, self.queued, self.awaited)
        return all(event.query() for event in events if event is not None)

    def is_valid(self) -> bool:
        return self.is_complete and (self.checksums is None or torch.equal(*self.checksums))

    def cost(self) -> float:
        """The seconds for which it held up the GPU, be it with work or by keeping the host busy."""
        waited = 0.0 if self.awaited is None else max(0.0, _seconds(self.awaited, self.done))
        return _seconds(self.begun, self.queued) + waited

    def time_of_steps(self) -> float:
        """The seconds that the GPU took for the steps before it."""
        return _seconds(self.since, self.begun)


class CudaCopier:
    """Makes the copies of one loop. It times them on the GPU, since the host may be many steps ahead."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        """`devices` are those that are known to be in use. Any other is timed from its first copy."""
        self._since = {device: _event_on(torch.cuda.current_stream(device)) for device in devices}
        self._begun: dict[torch.device, Any] = {}
        self._side_streams: dict[torch.device, Any] = {}
        self._optimizer_streams: set[Any] = set()
        self._pending: dict[torch.device, CudaCopy] = {}
        self._may_overlap = True
        # For all optimizers, since a wrapper such as accelerate's takes no hook. It runs before their own.
        self._hook = register_optimizer_step_pre_hook(self._before_update)

    def before_reading(self) -> None:
        """Marks the end of the steps. Reading the state may wait for them, which is no cost of its own."""
        for device in self._since:
            own = torch.cuda.current_stream(device)
            for other in self._beside(own):
                own.wait_stream(other)
            self._begun[device] = _event_on(own)

    def _beside(self, own: Any) -> list[Any]:
        """The program's other streams on that GPU. Its steps need not run on the one that is current here."""
        return [each for each in self._optimizer_streams - {own} if each.device == own.device]

    def begin(self, pairs: Sequence[_Pair], *, is_pinned: bool) -> list[CudaCopy]:
        """Queues the copies of these CUDA tensors."""
        by_device: dict[torch.device, list[_Pair]] = {}
        for place, source in pairs:
            by_device.setdefault(source.device, []).append((place, source.detach()))
        self._pending = {
            device: self._begin_on(device, each, may_overlap=is_pinned and self._may_overlap)
            for device, each in by_device.items()
        }
        return list(self._pending.values())

    def _begin_on(self, device: torch.device, pairs: list[_Pair], *, may_overlap: bool) -> CudaCopy:
        own = torch.cuda.current_stream(device)
        begun = self._begun.get(device) or _event_on(own)
        now: list[_Pair] = []
        later: list[_Pair] = []
        for place, source in pairs:
            is_large = source.nbytes >= _LARGE and source.is_contiguous()
            (later if may_overlap and is_large else now).append((place, source))
        checksums = None
        is_complete = True
        try:
            copy_all([place for place, _ in now], [source for _, source in now], non_blocking=True)
            if later:
                checksums = self._overlap(own, _batches(later))
        except torch.OutOfMemoryError:  # A buffer did not fit. That may cost a snapshot, but not the job.
            is_complete = False
        queued = _event_on(own)
        for other in self._beside(own):
            other.wait_event(queued)
        done = _event_on(self._side_streams.get(device, own)) if later else queued
        since = self._since.get(device, begun)
        self._since[device] = queued
        return CudaCopy(pairs, since, begun, queued, done, checksums=checksums, is_complete=is_complete)

    def _overlap(self, own: Any, batches: list[list[_Pair]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Queues the copies on the side stream, and returns their `checksums`."""
        expected = _pass_through_buffer(batches, own.device, saves=False)
        if own.device not in self._side_streams:
            self._side_streams[own.device] = torch.cuda.Stream(own.device)
        side = self._side_streams[own.device]
        side.wait_stream(own)
        with torch.cuda.stream(side):
            return expected, _pass_through_buffer(batches, own.device, saves=True)

    def _before_update(self, *_: object) -> None:
        """The optimizers' hook. It makes their stream wait for the copies."""
        # Waiting would break a graph that is being compiled or captured. A forked child cannot use CUDA.
        if torch.compiler.is_compiling():
            return
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return
        self._optimizer_streams.update(map(torch.cuda.current_stream, list(self._since)))
        for device, copy in self._pending.items():
            if copy.checksums:
                stream = torch.cuda.current_stream(device)
                copy.awaited = copy.awaited or _event_on(stream)
                stream.wait_event(copy.done)

    def finish(self) -> bool:
        """Forgets the copies, which must be done. Returns whether they are valid."""
        copies, self._pending = self._pending, {}
        is_valid = all(copy.is_valid() for copy in copies.values())
        self._may_overlap &= is_valid
        return is_valid

    def close(self) -> None:
        self._hook.remove()


def _event_on(stream: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _seconds(first: Any, second: Any) -> float:
    return float(first.elapsed_time(second)) / 1000


def _batches(pairs: Sequence[_Pair]) -> list[list[_Pair]]:
    """Cuts the pairs into pieces of bytes, and groups those that fit the buffer together."""
    size = _ROWS * _ROW_WORDS * 8
    batches: list[list[_Pair]] = []
    room = 0
    for pair in pairs:
        places, sources = (each.view(-1).view(torch.uint8).split(size) for each in pair)
        for place, source in zip(places, sources, strict=True):
            if source.nbytes > room:
                batches.append([])
                room = size
            batches[-1].append((place, source))
            room -= source.nbytes
    return batches


def _pass_through_buffer(batches: list[list[_Pair]], device: torch.device, *, saves: bool) -> torch.Tensor:
    """Queues the checksums of all batches, and returns where on the host they will be.

    With `saves`, each batch goes from the buffer to its places. So the checksums are of what was saved.
    """
    rows = torch.zeros(_ROWS, _ROW_WORDS, dtype=torch.int64, device=device)
    buffer = rows.view(-1).view(torch.uint8)
    sums = []
    for batch in batches:
        sizes = [source.nbytes for _, source in batch]
        filled = buffer[: sum(sizes)]
        torch.cat([source for _, source in batch], out=filled)
        sums.append(rows.sum(1))
        if saves:
            copy_all([place for place, _ in batch], filled.split(sizes), non_blocking=True)
    return torch.cat(sums).to("cpu", non_blocking=True)
