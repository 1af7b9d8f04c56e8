"""The communicator for CPU tensors in a group that spans hosts.

The caller's thread only records a collective and queues it. One thread of ours then takes each in turn:

1. It exchanges headers with all ranks, and compares them. If they disagree, the call waits for its verdict.
2. If every input came inline with its header, it computes the output from those.
3. Otherwise it runs the collective's algorithm.

Once the group is stopped, none of our threads touches a user's tensor.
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
    Arithmetic,
    Plan,
    header_of,
    signature_of,
    sizes_by_rank,
)
from hangless.engines.multihost._spans import Span, Staging, span_of
from hangless.engines.multihost._topology import Topology
from hangless.engines.multihost._transport import Transport, TransportError
from hangless.record import _layout as layout
from hangless.record._agreement import COPIES, PAIRWISE
from hangless.record._layout import ALL_GATHER, BROADCAST, GATHER, REDUCE, REDUCE_SCATTER, SCATTER
from hangless.system._threads import start_thread

if TYPE_CHECKING:
    from hangless._native import CallOptions, CallSpec, Sizes, View

# When this runs out, teardown leaves the engine's threads behind. Disconnecting ends their waits within
# milliseconds, except for a transfer that has begun, on a torch where `interrupt_transfer` does not work.
_THREAD_JOIN_TIMEOUT = 1.0
# Even a rank that leaves in a hurry gives its finished calls' bytes this long to reach the peers.
_MIN_FLUSH_TIMEOUT = 0.1
_this_thread = threading.local()


def is_engine_thread() -> bool:
    """Whether this is one of the threads that move calls, which must not wait for a call themselves.

    The garbage collector may run a program's finalizer on such a thread at any point.
    """
    return hasattr(_this_thread, "is_engine")


class MultihostComm(TrackedComm):
    """A `MemoryComm` that uses shared memory within each host, and a `Transport` between hosts."""

    def __init__(
        self,
        context: CommContext,
        transport: Transport,
        hosts: Sequence[Sequence[int]],
        local: _native.Comm | None,
        connect: Callable[[], None] | None,
    ) -> None:
        """`hosts` lists each host's group ranks. `local` joins this host's ranks, if there are several.

        With `connect`, the transport is connected only by the first collective. Sends and receives are
        then refused, since connecting takes all ranks.
        """
        super().__init__(context)
        self.transport = transport
        self.gate = Gate()
        self._local = local
        self._connect = connect
        self._takes_messages = connect is None
        self._sites_must_agree = context.sites_must_agree
        self._by_host = Topology(transport, hosts, local, self.gate)
        # For `reduce` and the pairwise calls, which treat every rank as a host.
        self._by_rank = Topology(transport, [(rank,) for rank in range(self.size)], None, self.gate)
        self._header_exchange = HeaderExchange(self._by_host)
        self._algorithms = Algorithms(self._moved)
        self._messages = Messages(self)
        self._queue: SimpleQueue[Plan | None] = SimpleQueue()  # None ends the thread.
        self._running: Plan | None = None
        self._threads: list[threading.Thread] = []
        self.start_thread("collectives", self._run_collectives)

    def start_thread(self, role: str, loop: Callable[[], None]) -> None:
        """Starts a thread that moves calls, and that `release` waits for."""
        self._threads.append(start_thread(role, self._thread_main, loop))

    def _thread_main(self, loop: Callable[[], None]) -> None:
        _this_thread.is_engine = True
        try:
            loop()
        except StoppedError:
            pass
        except Exception as error:  # Without this thread, the calls would only wait for their timeout.
            for call in self.pending():
                self.note_backend_error(call, error_summary(error))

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
        source = Span.of(input)
        target = Span.of(output)
        lengths = source.length, target.length
        given_sizes = send_sizes, receive_sizes
        sends, receives = sizes_by_rank(kind, self.rank, self.size, peer, lengths, given_sizes)
        counts_output = kind in (SCATTER, REDUCE_SCATTER) or input is None
        elements = (target.length if counts_output else source.length) // itemsize
        signature = signature or signature_of(kind, sends, receives)
        metadata = CallMetadata(kind, dtype, itemsize, reduce_op, elements, peer, tag, signature)
        call = Plan(self, metadata, timeout, kept)
        call.input = source
        call.output = target
        call.site = site
        call.sends = sends
        call.receives = receives
        if not call.is_message:
            max_inline_bytes = self._header_exchange.max_inline_bytes
            call.header = header_of(call, self.rank, weight, site_hash, max_inline_bytes)
        elif not self._takes_messages:
            raise RuntimeError("hangless: a group that stands in for NCCL cannot send or receive CPU tensors")
        call.is_submitted = False
        try:
            with self.lock:  # Held over both, so that calls are queued in the order of their numbers.
                if not self._register(call, site, 1 if blocking else 0, tag):
                    return call
                if call.is_message:
                    self._messages.add(call)
                else:
                    self._queue.put(call)
            call.is_submitted = True
            if blocking:
                call.block(float("inf"))
        except BaseException:  # It can come at any point, so the call may have a number and yet never run.
            call.give_up()
            raise
        return call

    def _moved(self) -> None:
        if self._running:
            self._running.entry.moved()

    def _run_collectives(self) -> None:
        """The loop of the collectives' thread. It ends at the first call that cannot be finished."""
        while True:
            call = self._queue.get()
            if call is None or self.stopped:
                return
            self._running = call
            call.entry.insist()  # The diagnosis needs the running call's record, however full the ledger is.
            try:
                if connect := self._connect:
                    self._connect = None
                    connect()
                with self.gate:
                    headers = self._header_exchange.exchange(call.header, call.input)
                if not self._compare_headers(call, headers):  # Outside the gate: it takes the job lock.
                    return
                with self.gate:
                    self._move(call, headers)
            except TransportError as error:
                self.note_backend_error(call, str(error))
                return
            self.finish(call)
            # Do not keep the call, and with it a sparse result, while the queue is empty.
            self._running = None
            call = None

    def _compare_headers(self, call: Plan, headers: list[CallHeader]) -> bool:
        """Returns whether all ranks have made the same call, and refuses it if they have not."""
        own = call.header.fingerprint
        if any(header.fingerprint != own for header in headers):
            self.refuse(call, description=describe_mismatch(headers, self.transport.members))
        elif call.kind in PAIRWISE and not is_balanced(headers):
            self.refuse(call)
        elif call.kind in COPIES:
            if len({header.copied_dtype for header in headers} - {0}) > 1:
                self._note_dtypes(call, headers)
        elif len({header.site for header in headers} - {0}) > 1:
            if self._sites_must_agree:
                self.refuse(call, layout.SITES_DIFFER)
            else:
                self.note_conflict(call, tuple(header.site for header in headers), layout.SITES_DIFFER)
        return not call.mismatch

    def _note_dtypes(self, call: Plan, headers: list[CallHeader]) -> None:
        """Notes a copy in which ranks have passed different dtypes."""
        # The other ranks exchange bytes only with the root, so if any dtype fits that, all is well.
        if call.peer == layout.NO_PEER or headers[call.peer].copied_dtype:
            origins = tuple((header.site, header.copied_dtype) for header in headers)
            self.note_conflict(call, (call.kind, origins), layout.DTYPES_DIFFER)

    def _move(self, call: Plan, headers: list[CallHeader]) -> None:
        """Produces the output of a call that all ranks agree on."""
        if call.kind == layout.SPARSE_ALL_REDUCE:  # An all-gather, whose sizes only the headers tell.
            call.receives = tuple([header.balance for header in headers])
            call.gathered = bytearray(sum(call.receives))
            call.output = span_of(call.gathered)
        if all(header.inline_bytes >= 0 for header in headers):
            self._finish_from_inline(call, headers)
        else:
            call.entry.moved()
            self._move_in_steps(call, headers)

    def _finish_from_inline(self, call: Plan, headers: list[CallHeader]) -> None:
        """Computes the output from the inputs that came with the headers. Nothing more is sent."""
        kind = call.kind
        if kind in IN_PLACE or kind == REDUCE_SCATTER:
            target = call.output if kind == REDUCE_SCATTER else call.input
            if target.length and (kind != REDUCE or call.peer == self.rank):
                own_start = sum(call.sends[: self.rank]) if kind == REDUCE_SCATTER else 0
                inputs = [header.address + own_start for header in headers]
                self._algorithms.reduce_into(Arithmetic.of(call, headers), inputs, target, True)
        elif kind == BROADCAST:
            Span.at(headers[call.peer].address, call.output.length).copy_to(call.output)
        elif call.output.length:
            # An input that has a block for each rank is sent inline only if all its blocks are of one size.
            index = self.rank if kind in (SCATTER, layout.ALL_TO_ALL) else 0
            blocks = (
                Span.at(header.address + index * size, size)
                for header, size in zip(headers, call.receives, strict=True)
            )
            Span.joined(blocks).copy_to(call.output)

    def _move_in_steps(self, call: Plan, headers: list[CallHeader]) -> None:
        """Runs the call's algorithm, on copies of any tensors that overlap in a way that it cannot bear."""
        kind = call.kind
        algorithms = self._algorithms
        copies = Staging()
        call.kept = call.kept, copies  # Gloo may send from them, so they live as long as the tensors do.
        source = call.input
        output = call.input if kind in IN_PLACE else call.output
        target = output
        if output.overlaps_itself():  # Other ranks' results pass through it, and would overwrite each other.
            target = output.copy_to(copies.buffer("output", output.length))
        if kind not in IN_PLACE and _overlap_is_unsafe(call, self.rank):
            source = source.copy_to(copies.buffer("input", source.length))

        if kind == REDUCE:
            algorithms.all_reduce(self._by_rank, Arithmetic.of(call, headers), target, call.peer)
        elif kind == layout.ALL_REDUCE:
            algorithms.all_reduce(self._by_host, Arithmetic.of(call, headers), target, None)
        elif kind == REDUCE_SCATTER:
            blocks = source.split(call.sends)
            algorithms.reduce_scatter(self._by_host, Arithmetic.of(call, headers), blocks, target)
        elif kind == BROADCAST:
            algorithms.broadcast(self._by_host, source if call.peer == self.rank else target, call.peer)
        elif kind in PAIRWISE:
            algorithms.pairwise(self._by_rank, source.split(call.sends), target.split(call.receives))
        else:
            algorithms.all_gather(self._by_host, source, target.split(call.receives))
        target.copy_to(output)

    def poll(self) -> None:
        if self._local and self._pending:
            # A rank that leaves says so in its host's shared memory, under its number on that host.
            departed_locally = self._local.departed
            if departed_locally:
                for index, rank in enumerate(self._by_host.local_ranks):
                    if departed_locally >> index & 1:
                        self.departed |= 1 << rank
        super().poll()

    def flush(self, timeout: float) -> None:
        if self.stopped:
            return
        # The peers may never read the bytes of a call that is being abandoned, so they get little time.
        is_abandoning = any(call.kind != layout.RECV for call in self.pending())
        timeout = _MIN_FLUSH_TIMEOUT if is_abandoning else max(timeout, _MIN_FLUSH_TIMEOUT)
        self.transport.flush(time.monotonic() + timeout)

    def _abort(self) -> None:
        self.gate.shut()  # First: each of the following wakes threads, which must not go on copying.
        if self._local:
            self._local.stop()
        self._queue.put(None)
        self._messages.stop()
        self.transport.disconnect()

    def release(self, deadline: float) -> None:
        deadline = min(deadline, time.monotonic() + _THREAD_JOIN_TIMEOUT)
        if self._local:
            self._local.close()
        for thread in self._threads:
            if thread is not threading.current_thread():  # A finalizer may be running this on one of them.
                thread.join(max(0.0, deadline - time.monotonic()))
        self.transport.close()

    def close_after_fork(self) -> None:
        super().close_after_fork()
        self.transport.close_after_fork()


def _overlap_is_unsafe(call: Plan, rank: int) -> bool:
    """Whether writing the output could spoil input that has yet to be read.

    One overlap is safe: the smaller tensor may be exactly this rank's block of the larger.
    """
    if not call.input.overlaps(call.output):
        return False
    if call.kind in (ALL_GATHER, GATHER):
        smaller = call.input
        blocks = call.output.split(call.receives)
    elif call.kind in (REDUCE_SCATTER, SCATTER):
        smaller = call.output
        blocks = call.input.split(call.sends)
    else:
        return True
    own_block = blocks.pop(rank)
    return own_block.pieces != smaller.pieces or smaller.overlaps(Span.joined(blocks))
