"""One of a rank's two slots, mapped into its process."""

from __future__ import annotations

import mmap
import os
import time

import torch

from hangless.compat._copies import pin, unpin
from hangless.recovery.state._layout import Layout

# A mapping grows in such steps, so that a state which grows a little at a time seldom needs a new one.
_GROWTH = 2**20


class MappedSlot:
    """The slot's memory, and the place of each tensor in it. Both are kept from one snapshot to the next."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._memory: mmap.mmap | None = None
        self._layout: Layout | None = None
        self._places: list[torch.Tensor] = []
        self._pinned: tuple[torch.Tensor, torch.device] | None = None
        self._has_tried_pinning = False
        self._setup_time = 0.0
        self._has_been_used = False

    def prepare(self, layout: Layout, tree: bytes) -> list[torch.Tensor]:
        """Writes all but the tensors, and returns their places. Raises OSError if there is no memory."""
        if self._memory is None or len(self._memory) < layout.size:
            began_at = time.perf_counter()
            self.close()
            size = -(-layout.size // _GROWTH) * _GROWTH
            os.posix_fallocate(self._fd, 0, size)  # So that a lack of memory is an error, and no SIGBUS.
            # Mapping all pages at once takes a fraction of the time that a fault for each would.
            self._memory = mmap.mmap(self._fd, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._setup_time += time.perf_counter() - began_at
        if layout is not self._layout:
            with torch.inference_mode(False):  # The places must be writable in any mode.
                self._places = layout.prepare(self._memory)
            self._layout = layout
        layout.write_tree(self._memory, tree)
        return self._places

    def pin(self, device: torch.device) -> bool:
        """Lets the GPUs copy here in the background. Returns False if CUDA refuses, which is only slower."""
        if self._memory and not self._has_tried_pinning:
            self._has_tried_pinning = True
            began_at = time.perf_counter()
            whole = torch.frombuffer(self._memory, dtype=torch.uint8)
            self._pinned = (whole, device) if pin(whole, device) else None
            self._setup_time += time.perf_counter() - began_at
        return self._pinned is not None

    def take_setup_time(self) -> float:
        """The seconds that mapping and pinning took, after the slot's first snapshot, and else 0.

        A state that keeps growing has that cost again and again, so only the first time is set apart.
        """
        seconds = 0.0 if self._has_been_used else self._setup_time
        self._has_been_used = True
        return seconds

    def close(self) -> None:
        """Lets go of the mapping, which ends with the last tensor in it. No copy may be pending."""
        if self._pinned is not None:
            unpin(*self._pinned)
        self._pinned = None
        self._has_tried_pinning = False
        self._places = []
        self._layout = None
        self._memory = None
