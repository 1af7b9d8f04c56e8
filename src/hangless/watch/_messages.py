"""Records a watched group's sends and receives on Gloo, which shows a message's end only to its waiter."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from hangless import _native
from hangless.compat import _work
from hangless.record import _layout as layout
from hangless.watch._open_call import OpenCall, Record, keep_as_last
from hangless.watch._part import Part

_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(layout.DTYPES) if name}


class Messages:
    """The messages of one group.

    A send ends once its bytes are in a socket, so a receive may wait for a message that is on its way. To
    show that, a record's `offered` counts the messages between its two ranks that have ended on this one.
    """

    def __init__(self, part: Part, timeout: int) -> None:
        self.part = part
        self._timeout = timeout
        self._ledger = part.context.ledger
        self._index = part.supervised.index
        self._site_here = part.context.sites.nearest.here
        self._count = 0
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._last_sends: dict[int, _native.Entry] = {}

    def begin(self, kind: int, tensor: torch.Tensor, peer: int, tag: int) -> OpenCall | None:
        """Records a message that Gloo has taken. None if the group is no longer watched."""
        native = self._ledger.native
        if native is None or self.part.is_stopped:
            return None
        self._count += 1
        dtype = tensor.dtype
        # By position, which takes half as long.
        record = Record(
            *(self._index, self._count, kind, self._site_here(3).number, self._timeout, 0),
            *(_DTYPE_CODES.get(dtype, 0), dtype.itemsize, 0, tensor.numel(), peer, tag),
        )
        return OpenCall(self._ledger, native, record)

    def begin_wait(self, call: OpenCall, *, has_timeout: bool) -> None:
        record = call.record
        if record.kind == layout.RECV:
            call.entry.match(layout.NO_PEER, self._received[record.peer])
        # Nothing shows whether a message is on its way to a receive from anyone, so that proves no deadlock.
        if has_timeout or record.peer == layout.NO_PEER:
            call.set_waiters(0, 1)
        else:
            call.set_waiters(1, 0)
        self.part.waits.add(call)

    def finish(self, call: OpenCall, work: Any) -> None:
        """Records that the wait for a message has returned."""
        self.part.waits.discard(call)
        peer = call.record.peer
        if call.record.kind == layout.RECV:
            self._received[_work.source_of(work) if peer == layout.NO_PEER else peer] += 1
        else:
            self._sent[peer] += 1
            call.entry.match(layout.NO_PEER, self._sent[peer])
            keep_as_last(self._last_sends, peer, call.entry)
        call.entry.finish(True)

    def abandon(self, call: OpenCall) -> None:
        """Records that the wait has raised for a reason of this rank's own."""
        self.part.waits.discard(call)
        call.entry.finish(False)
