"""CPU tensors between hosts: shared memory inside each host, and a wrapped backend's wire between them.

One thread runs the collectives in order. Once the group is stopped, no thread touches a user's tensor.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING

from hangless import _native
from hangless.engines._interface import CommContext
from hangless.engines._tracked import CallMetadata, TrackedComm, error_summary
from hangless.engines.multihost._algorithms import Algorithms
from hangless.engines.multihost._gate import Gate, StoppedError
from hangless.engines.multihost._headers import CallHeader, Table, account_of, is_balanced
from hangless.engines.multihost._p2p import Messages
from hangless.engines.multihost._plans import (
    IN_PLACE,
    PAIRWISE,
    Arithmetic,
    Plan,
    header_of,
    signature_of,
    sizes_by_rank,
)
from hangless.engines.multihost._spans import Span, Staging
from hangless.engines.multihost._topology import Topology, span_of
from hangless.engines.multihost._transport import Transport, TransportError
from hangless.record import _layout as layout
from hangless.record._layout import ALL_GATHER, BROADCAST, GATHER, REDUCE, REDUCE_SCATTER, SCATTER
from hangless.system._threads import start_thread

if TYPE_CHECKING:
    from hangless._native import CallOptions, CallSpec, Sizes, View

# A thread that is still there by then is in a receive that Gloo will never end.
_THREAD_PATIENCE = 1.0
_HASTY_FLUSH = 0.1
_thread = threading.local()


def is_engine_thread() -> bool:
    """Whether this thread moves calls. The collector may run a program's finalizer on it, at any point."""
    return hasattr(_thread, "carries")


class MultihostComm(TrackedComm):
    def __init__(
        self,
        place: CommContext,
        wire: Transport,
        hosts: Sequence[Sequence[int]],
        local: _native.Comm | None,
        connect: Callable[[], None] | None,
    ) -> None:
        """With `connect`, the wire is connected only by the first collective, and carries no messages."""
        super().__init__(place)
        self.wire, self.gate, self._local = wire, Gate(), local
        self._connect, self._takes_messages = connect, connect is None
        self._sites_must_agree = place.sites_must_agree
        self._by_host = Topology(wire, hosts, local, self.gate)
        self._by_rank = Topology(wire, [(rank,) for rank in range(self.size)], None, self.gate)
        self._table = Table(self._by_host)
        self._steps = Algorithms(self._moved)
        self._messages = Messages(self)
        self._queue: SimpleQueue[Plan | None] = SimpleQueue()
        self._running: Plan | None = None
        self._threads: list[threading.Thread] = []
        self.start_thread("collectives", self._work)

    def start_thread(self, role: str, loop: Callable[[], None]) -> None:
        self._threads.append(start_thread(role, self._carry, loop))

    def _carry(self, loop: Callable[[], None]) -> None:
        _thread.carries = True
        try:
            loop()
        except StoppedError:
            pass
        except Exception as error:
            for call in self.pending():
                self.broke(call, error_summary(error))

    def issue(
        self,
        how: CallOptions,
        what: CallSpec,
        input: View,
        output: View,
        kept: object,
        send_sizes: Sizes = None,
        receive_sizes: Sizes = None,
        /,
    ) -> Plan:
        blocking, site, site_hash, timeout = how
        kind, dtype, itemsize, reduce_op, weight, peer, tag, signature = what
        source, target = Span.of(input), Span.of(output)
        lengths = source.length, target.length
        sizes = sizes_by_rank(kind, self.rank, self.size, peer, lengths, (send_sizes, receive_sizes))
        elements = lengths[kind in (SCATTER, REDUCE_SCATTER) or input is None] // itemsize
        facts = CallMetadata(
            kind, dtype, itemsize, reduce_op, elements, peer, tag, signature or signature_of(kind, *sizes)
        )
        call = Plan(self, facts, timeout, kept)
        call.input, call.output, (call.sends, call.receives) = source, target, sizes
        if not call.is_message:
            call.card = header_of(
                call, self.rank, source.length, weight, site_hash, self._table.largest_rider
            )
        elif not self._takes_messages:
            raise RuntimeError("hangless: a group that stands in for NCCL cannot send or receive CPU tensors")
        call.is_under_way = False
        try:
            with self.lock:
                if not self._enter(call, site, blocking, tag):
                    return call
                if call.is_message:
                    self._messages.add(call)
                else:
                    self._queue.put(call)
            call.is_under_way = True
            if blocking:
                call.block(float("inf"))
        except BaseException:  # The call may have its place in the order, and yet never run.
            call.give_up()
            raise
        return call

    def _moved(self) -> None:
        if self._running:
            self._running.entry.moved()

    def _work(self) -> None:
        while (call := self._queue.get()) and not self.stopped:
            self._running = call
            call.entry.insist()
            try:
                if connect := self._connect:
                    self._connect = None
                    connect()
                with self.gate:
                    cards = self._table.exchange(call.card, call.input)
                if not self._agree(call, cards):
                    return
                with self.gate:
                    self._move(call, cards)
            except TransportError as error:
                self.broke(call, str(error))
                return
            self.finish(call)
            self._running = call = None

    def _agree(self, call: Plan, cards: list[CallHeader]) -> bool:
        own = call.card.fingerprint
        if any(card.fingerprint != own for card in cards):
            self.refuse(call, account=account_of(cards, self.wire.members))
        elif call.kind in PAIRWISE and not is_balanced(cards):
            self.refuse(call)
        elif len({card.site for card in cards} - {0}) > 1:
            if self._sites_must_agree:
                self.refuse(call, layout.SITES_DIFFER)
            else:
                self.note_site_conflict(call, tuple(card.site for card in cards))
        return not call.mismatch

    def _move(self, call: Plan, cards: list[CallHeader]) -> None:
        if call.kind == layout.SPARSE_ALL_REDUCE:
            call.receives = tuple([card.balance for card in cards])
            call.gathered = bytearray(sum(call.receives))
            call.output = span_of(call.gathered)
        if all(card.riding >= 0 for card in cards):
            self._take_riders(call, cards)
        else:
            call.entry.moved()
            self._move_in_steps(call, cards)

    def _take_riders(self, call: Plan, cards: list[CallHeader]) -> None:
        kind, rank, steps = call.kind, self.rank, self._steps
        if kind in IN_PLACE or kind == REDUCE_SCATTER:
            skip, target = (sum(call.sends[:rank]), call.output) if call.sends else (0, call.input)
            if target.length and (kind != REDUCE or call.peer == rank):
                steps.finish(
                    Arithmetic.of(call, cards), [card.address + skip for card in cards], target, True
                )
        elif kind == BROADCAST:
            Span.at(cards[call.peer].address, call.output.length).copy_to(call.output)
        elif call.output.length:
            index = rank if kind in (SCATTER, layout.ALL_TO_ALL) else 0
            parts = zip(cards, call.receives, strict=True)
            Span.joined(Span.at(card.address + index * size, size) for card, size in parts).copy_to(
                call.output
            )

    def _move_in_steps(self, call: Plan, cards: list[CallHeader]) -> None:
        kind, steps, spare = call.kind, self._steps, Staging()
        source, output = call.input, call.input if kind in IN_PLACE else call.output
        call.kept, target = (call.kept, spare), output
        if output.overlaps_itself():  # Other ranks' results pass through it.
            target = output.copy_to(spare.take("output", output.length))
        if kind not in IN_PLACE and _overlap_is_unsafe(call, self.rank):
            source = source.copy_to(spare.take("input", source.length))
        if kind in IN_PLACE:
            level, root = (self._by_rank, call.peer) if kind == REDUCE else (self._by_host, None)
            steps.all_reduce(level, Arithmetic.of(call, cards), target, root)
        elif kind == REDUCE_SCATTER:
            steps.reduce_scatter(self._by_host, Arithmetic.of(call, cards), source.split(call.sends), target)
        elif kind == BROADCAST:
            steps.broadcast(self._by_host, source if call.peer == self.rank else target, call.peer)
        elif kind in PAIRWISE:
            steps.pairwise(self._by_rank, source.split(call.sends), target.split(call.receives))
        else:
            steps.all_gather(self._by_host, source, target.split(call.receives))
        target.copy_to(output)

    def poll(self) -> None:
        if self._local and self._pending and (gone := self._local.departed):
            for index, rank in enumerate(self._by_host.neighbours):
                self.departed |= (gone >> index & 1) << rank
        super().poll()

    def flush(self, patience: float) -> None:
        if not self.stopped:
            is_abandoning = any(call.kind != layout.RECV for call in self.pending())
            self.wire.flush(
                time.monotonic() + (_HASTY_FLUSH if is_abandoning else max(patience, _HASTY_FLUSH))
            )

    def _abort(self) -> None:
        self.gate.shut()
        if self._local:
            self._local.stop()
        self._queue.put(None)
        self._messages.stop()
        self.wire.cut()

    def release(self, deadline: float) -> str:
        deadline = min(deadline, time.monotonic() + _THREAD_PATIENCE)
        if self._local:
            self._local.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
        self.wire.close()
        return ""

    def close_after_fork(self) -> None:
        super().close_after_fork()
        self.wire.close_after_fork()


def _overlap_is_unsafe(call: Plan, rank: int) -> bool:
    """The smaller tensor may be exactly this rank's block of the larger."""
    if not call.input.overlaps(call.output):
        return False
    if call.kind in (ALL_GATHER, GATHER):
        part, whole, sizes = call.input, call.output, call.receives
    elif call.kind in (REDUCE_SCATTER, SCATTER):
        part, whole, sizes = call.output, call.input, call.sends
    else:
        return True
    blocks = whole.split(sizes)
    return blocks.pop(rank).pieces != part.pieces or part.overlaps(Span.joined(blocks))
