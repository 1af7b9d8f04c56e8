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
from hangless.engines.multihost._headers import CallHeader, HeaderExchange, describe_mismatch, is_balanced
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
_THREAD_JOIN_TIMEOUT = 1.0
_MIN_FLUSH_TIMEOUT = 0.1
_thread = threading.local()


def is_engine_thread() -> bool:
    """Whether this thread moves calls. The collector may run a program's finalizer on it, at any point."""
    return hasattr(_thread, "carries")


class MultihostComm(TrackedComm):
    def __init__(
        self,
        context: CommContext,
        transport: Transport,
        hosts: Sequence[Sequence[int]],
        local: _native.Comm | None,
        connect: Callable[[], None] | None,
    ) -> None:
        """With `connect`, the wire is connected only by the first collective, and carries no messages."""
        super().__init__(context)
        self.transport, self.gate, self._local = transport, Gate(), local
        self._connect, self._takes_messages = connect, connect is None
        self._sites_must_agree = context.sites_must_agree
        self._by_host = Topology(transport, hosts, local, self.gate)
        self._by_rank = Topology(transport, [(rank,) for rank in range(self.size)], None, self.gate)
        self._header_exchange = HeaderExchange(self._by_host)
        self._algorithms = Algorithms(self._moved)
        self._messages = Messages(self)
        self._queue: SimpleQueue[Plan | None] = SimpleQueue()
        self._running: Plan | None = None
        self._threads: list[threading.Thread] = []
        self.start_thread("collectives", self._run_collectives)

    def start_thread(self, role: str, loop: Callable[[], None]) -> None:
        self._threads.append(start_thread(role, self._thread_main, loop))

    def _thread_main(self, loop: Callable[[], None]) -> None:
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
        options: CallOptions,
        spec: CallSpec,
        input: View,
        output: View,
        kept: object,
        send_sizes: Sizes = None,
        receive_sizes: Sizes = None,
        /,
    ) -> Plan:
        blocking, site, site_hash, timeout = options
        kind, dtype, itemsize, reduce_op, weight, peer, tag, signature = spec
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
                call, self.rank, source.length, weight, site_hash, self._header_exchange.max_inline_bytes
            )
        elif not self._takes_messages:
            raise RuntimeError("hangless: a group that stands in for NCCL cannot send or receive CPU tensors")
        call.is_submitted = False
        try:
            with self.lock:
                if not self._register(call, site, blocking, tag):
                    return call
                if call.is_message:
                    self._messages.add(call)
                else:
                    self._queue.put(call)
            call.is_submitted = True
            if blocking:
                call.block(float("inf"))
        except BaseException:  # The call may have its place in the order, and yet never run.
            call.give_up()
            raise
        return call

    def _moved(self) -> None:
        if self._running:
            self._running.entry.moved()

    def _run_collectives(self) -> None:
        while (call := self._queue.get()) and not self.stopped:
            self._running = call
            call.entry.insist()
            try:
                if connect := self._connect:
                    self._connect = None
                    connect()
                with self.gate:
                    headers = self._header_exchange.exchange(call.card, call.input)
                if not self._agree(call, headers):
                    return
                with self.gate:
                    self._move(call, headers)
            except TransportError as error:
                self.broke(call, str(error))
                return
            self.finish(call)
            self._running = call = None

    def _agree(self, call: Plan, headers: list[CallHeader]) -> bool:
        own = call.card.fingerprint
        if any(header.fingerprint != own for header in headers):
            self.refuse(call, description=describe_mismatch(headers, self.transport.members))
        elif call.kind in PAIRWISE and not is_balanced(headers):
            self.refuse(call)
        elif len({header.site for header in headers} - {0}) > 1:
            if self._sites_must_agree:
                self.refuse(call, layout.SITES_DIFFER)
            else:
                self.note_site_conflict(call, tuple(header.site for header in headers))
        return not call.mismatch

    def _move(self, call: Plan, headers: list[CallHeader]) -> None:
        if call.kind == layout.SPARSE_ALL_REDUCE:
            call.receives = tuple([header.balance for header in headers])
            call.gathered = bytearray(sum(call.receives))
            call.output = span_of(call.gathered)
        if all(header.inline_bytes >= 0 for header in headers):
            self._finish_from_inline(call, headers)
        else:
            call.entry.moved()
            self._move_in_steps(call, headers)

    def _finish_from_inline(self, call: Plan, headers: list[CallHeader]) -> None:
        kind, rank, algorithms = call.kind, self.rank, self._algorithms
        if kind in IN_PLACE or kind == REDUCE_SCATTER:
            skip, target = (sum(call.sends[:rank]), call.output) if call.sends else (0, call.input)
            if target.length and (kind != REDUCE or call.peer == rank):
                algorithms.finish(
                    Arithmetic.of(call, headers), [header.address + skip for header in headers], target, True
                )
        elif kind == BROADCAST:
            Span.at(headers[call.peer].address, call.output.length).copy_to(call.output)
        elif call.output.length:
            index = rank if kind in (SCATTER, layout.ALL_TO_ALL) else 0
            parts = zip(headers, call.receives, strict=True)
            Span.joined(Span.at(header.address + index * size, size) for header, size in parts).copy_to(
                call.output
            )

    def _move_in_steps(self, call: Plan, headers: list[CallHeader]) -> None:
        kind, algorithms, spare = call.kind, self._algorithms, Staging()
        source, output = call.input, call.input if kind in IN_PLACE else call.output
        call.kept, target = (call.kept, spare), output
        if output.overlaps_itself():  # Other ranks' results pass through it.
            target = output.copy_to(spare.take("output", output.length))
        if kind not in IN_PLACE and _overlap_is_unsafe(call, self.rank):
            source = source.copy_to(spare.take("input", source.length))
        if kind in IN_PLACE:
            topology, root = (self._by_rank, call.peer) if kind == REDUCE else (self._by_host, None)
            algorithms.all_reduce(topology, Arithmetic.of(call, headers), target, root)
        elif kind == REDUCE_SCATTER:
            algorithms.reduce_scatter(
                self._by_host, Arithmetic.of(call, headers), source.split(call.sends), target
            )
        elif kind == BROADCAST:
            algorithms.broadcast(self._by_host, source if call.peer == self.rank else target, call.peer)
        elif kind in PAIRWISE:
            algorithms.pairwise(self._by_rank, source.split(call.sends), target.split(call.receives))
        else:
            algorithms.all_gather(self._by_host, source, target.split(call.receives))
        target.copy_to(output)

    def poll(self) -> None:
        if self._local and self._pending and (gone := self._local.departed):
            for index, rank in enumerate(self._by_host.local_ranks):
                self.departed |= (gone >> index & 1) << rank
        super().poll()

    def flush(self, timeout: float) -> None:
        if not self.stopped:
            is_abandoning = any(call.kind != layout.RECV for call in self.pending())
            self.transport.flush(
                time.monotonic() + (_MIN_FLUSH_TIMEOUT if is_abandoning else max(timeout, _MIN_FLUSH_TIMEOUT))
            )

    def _abort(self) -> None:
        self.gate.shut()
        if self._local:
            self._local.stop()
        self._queue.put(None)
        self._messages.stop()
        self.transport.cut()

    def release(self, deadline: float) -> str:
        deadline = min(deadline, time.monotonic() + _THREAD_JOIN_TIMEOUT)
        if self._local:
            self._local.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
        self.transport.close()
        return ""

    def close_after_fork(self) -> None:
        super().close_after_fork()
        self.transport.close_after_fork()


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
