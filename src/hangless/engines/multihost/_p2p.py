"""Sends and receives between hosts. For each peer that is used, a rank has a reading and a writing thread.

A message takes three kinds of packet, of 32 bytes each:

  OFFER    sender to receiver: the tag, the size and the dtype
  ACCEPT   receiver to sender: a receive has taken that offer, and whether it has flagged their dtypes
  DATA     sender to receiver: a message of up to 32 KiB follows inline. A longer one takes a packet for
           each piece of 2 MiB, and the piece goes in a transfer of its own

Neither call ends before both sides know of the match. So however long a packet takes, a send never looks as
if it waited for a receive that is over, and no deadlock is seen where there is none.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from hangless import _native
from hangless.engines._tracked import Call
from hangless.engines.multihost._gate import Gate
from hangless.engines.multihost._plans import Plan
from hangless.engines.multihost._spans import EMPTY, Span, Staging
from hangless.engines.multihost._transport import BULK, PACKETS, Transport, TransportError
from hangless.record._agreement import compared_dtype
from hangless.record._layout import DTYPES_DIFFER, NO_PEER, SEND

_T = TypeVar("_T")
_OFFER, _ACCEPT, _DATA = range(3)
# The kind of packet, a dtype and a site as in `_Offer`, the id of the send, a length, and an offer's tag or
# a piece's offset. An ACCEPT has a dtype, the receive's, only if that has been flagged.
_PACKET = struct.Struct("<BBxxIQqq")
_MAX_INLINE_BYTES = 32 * 1024
# Bounds the staging memory, and how long a large message keeps the writing thread from other packets.
_PIECE_BYTES = 2 * 2**20


class _Offer(NamedTuple):
    """A send, as its receiver knows it."""

    sender: int
    id: int
    """The id of the sender's call."""
    length: int
    tag: int
    dtype: int
    """The result of `compared_dtype`."""
    site: int
    """The sender's own number for the user's line, which tells a new conflict of dtypes from an old one."""

    @classmethod
    def of(cls, send: Plan, sender: int) -> _Offer:
        length = send.input.length
        metadata = send.metadata
        return cls(sender, send.id, length, metadata.tag, compared_dtype(metadata.dtype, length), send.site)


class MessageOwner(Protocol):
    """What sends and receives use of the communicator that they belong to."""

    rank: int
    size: int
    lock: Any
    transport: Transport
    gate: Gate

    def start_thread(self, role: str, loop: Callable[[], None]) -> None: ...
    def pending(self) -> list[Call]: ...
    def finish(self, call: Call) -> None: ...
    def refuse(self, call: Call) -> None: ...
    def note_conflict(self, call: Call, conflict: object, flag: int) -> bool: ...
    def depart(self, rank: int, /) -> None: ...


class Messages:
    """Matches a group's receives with the offers that arrive. The job lock guards all of its state."""

    def __init__(self, comm: MessageOwner) -> None:
        self._comm = comm
        self._channels: dict[int, _Channel] = {}
        # Both by tag, oldest first.
        self._unmatched_receives: dict[int, list[Plan]] = {}
        self._unmatched_offers: dict[int, list[_Offer]] = {}
        self._sends_to_self: dict[int, Plan] = {}  # By id.

    def _channel(self, peer: int) -> _Channel:
        if peer not in self._channels:
            self._channels[peer] = _Channel(self._comm, peer, self._on_offer)
        return self._channels[peer]

    def add(self, call: Plan) -> None:
        """Starts a send or a receive. The caller holds the job lock."""
        rank = self._comm.rank
        tag = call.metadata.tag
        if call.peer == NO_PEER:  # A receive from any rank must listen to all of them.
            for peer in range(self._comm.size):
                if peer != rank:
                    self._channel(peer)
        elif call.peer != rank:
            error = self._channel(call.peer).error
            if error:
                call.error = error
        if call.kind != SEND:
            if offer := _pop_first(self._unmatched_offers, tag, partial(_accepts, call)):
                self._match(call, offer)
            else:
                self._unmatched_receives.setdefault(tag, []).append(call)
        elif call.peer == rank:
            self._sends_to_self[call.id] = call
            self._on_offer(_Offer.of(call, rank))
        else:
            self._channels[call.peer].offer(call)

    def _on_offer(self, offer: _Offer) -> None:
        with self._comm.lock:
            if call := _pop_first(self._unmatched_receives, offer.tag, partial(_accepts, offer=offer)):
                self._match(call, offer)
            else:
                self._unmatched_offers.setdefault(offer.tag, []).append(offer)

    def _match(self, receive: Plan, offer: _Offer) -> None:
        """Pairs a receive with an offer. The caller holds the job lock."""
        comm = self._comm
        receive.peer = offer.sender
        receive.entry.match(offer.sender, offer.length)
        if offer.length > receive.output.length:
            comm.refuse(receive)
            return
        receive.output = receive.output.slice(0, offer.length)
        is_flagged = offer.dtype != receive.metadata.dtype and self._flag_dtypes(receive, offer)
        if offer.sender == comm.rank:
            send = self._sends_to_self.pop(offer.id)
            send.entry.match(comm.rank, offer.length)
            if is_flagged:
                comm.note_conflict(send, send.id, DTYPES_DIFFER)
            send.input.copy_to(receive.output)  # This needs no gate: the lock keeps `stop` out.
            comm.finish(receive)
            comm.finish(send)
        else:
            self._channels[offer.sender].accept(receive, offer, is_flagged)

    def _flag_dtypes(self, receive: Plan, offer: _Offer) -> bool:
        """Flags the receive if its dtype conflicts with the send's in a new way. Returns whether it does."""
        dtype = compared_dtype(receive.metadata.dtype, offer.length)
        conflict = offer.sender, offer.site, offer.dtype, receive.site, dtype
        return bool(dtype and offer.dtype) and self._comm.note_conflict(receive, conflict, DTYPES_DIFFER)

    def stop(self) -> None:
        """Matches no more receives, and ends the writing threads. Closing the transport ends the readers."""
        self._unmatched_receives.clear()
        for channel in self._channels.values():
            channel.tasks.put(None)


def _accepts(receive: Plan, offer: _Offer) -> bool:
    """Whether the receive takes messages from the offer's sender."""
    return receive.peer in (offer.sender, NO_PEER)


def _pop_first(by_tag: dict[int, list[_T]], tag: int, fits: Callable[[_T], bool]) -> _T | None:
    """Removes and returns the oldest item with that tag that fits."""
    for index, candidate in enumerate(by_tag.get(tag, ())):
        if fits(candidate):
            del by_tag[tag][index]
            if not by_tag[tag]:
                del by_tag[tag]
            return candidate
    return None


class _Channel:
    """The packets to and from one peer, and the two threads that move them."""

    def __init__(self, comm: MessageOwner, peer: int, on_offer: Callable[[_Offer], None]) -> None:
        self._comm = comm
        self._transport = comm.transport
        self._peer = peer
        self._on_offer = on_offer
        self._first_error = ""
        self.error = ""
        """Why the connection failed. It is set only once both threads have ended."""
        self._live_threads = 2  # Guarded by the job lock.
        self.tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """What the writing thread is to do. None ends it."""
        # Both by the id of the send. A call is put here before the packet that the peer will answer is sent.
        self._sends: dict[int, Plan] = {}
        self._receives: dict[int, Plan] = {}
        self._reader_staging = Staging()
        self._writer_staging = Staging()
        comm.start_thread("reader", partial(self._run_loop, self._read))
        comm.start_thread("writer", partial(self._run_loop, self._write))

    def offer(self, send: Plan) -> None:
        self._sends[send.id] = send
        _, id, length, tag, dtype, site = _Offer.of(send, self._comm.rank)
        self.tasks.put(partial(self._send_packet, _OFFER, id, length, tag, dtype=dtype, site=site))

    def accept(self, receive: Plan, offer: _Offer, is_flagged: bool) -> None:
        self._receives[offer.id] = receive
        receive.error = self.error  # The offer may have outlived its connection.
        dtype = receive.metadata.dtype if is_flagged else 0
        self.tasks.put(partial(self._send_packet, _ACCEPT, offer.id, dtype=dtype))

    def _run_loop(self, loop: Callable[[], None]) -> None:
        """Runs the reader or the writer. The second of them to end reports that the peer is gone."""
        comm = self._comm
        try:
            loop()
        except TransportError as error:
            self._first_error = self._first_error or str(error)
            self.tasks.put(None)
        with comm.lock:
            self._live_threads -= 1
            if not self._live_threads:  # Until then, the other thread may have a call's last bytes in hand.
                self.error = self._first_error
                for call in comm.pending():
                    if call.is_message and call.peer == self._peer:
                        call.error = self.error
                comm.depart(self._peer)

    # The writing thread.

    def _write(self) -> None:
        while task := self.tasks.get():
            task()

    def _send_packet(
        self,
        kind: int,
        id: int,
        length: int = 0,
        tag_or_offset: int = 0,
        inline: Span = EMPTY,
        dtype: int = 0,
        site: int = 0,
    ) -> None:
        packet = self._writer_staging.buffer("packet", _PACKET.size + inline.length)
        memory = _native.memory(packet.address, packet.length)
        _PACKET.pack_into(memory, 0, kind, dtype, site, id, length, tag_or_offset)
        if inline.length:
            with self._comm.gate:
                inline.copy_to(packet.slice(_PACKET.size, inline.length))
        self._transport.wait(self._transport.send(self._peer, packet, PACKETS))

    def _send_piece(self, send: Plan, start: int) -> None:
        """Sends one piece of an accepted message, and queues the next behind the other tasks."""
        if send.input.length <= _MAX_INLINE_BYTES:
            self._send_packet(_DATA, send.id, send.input.length, 0, send.input)
            self._comm.finish(self._sends.pop(send.id))
            return
        with self._comm.gate:
            piece = self._writer_staging.contiguous("piece", send.input.slice(start, _PIECE_BYTES))
            # Posted before the packet that announces it, so that the peer's reader never waits for us.
            transfer = self._transport.send(self._peer, piece, BULK)
        self._send_packet(_DATA, send.id, piece.length, start)
        self._transport.wait(transfer)
        send.entry.moved()
        if start + _PIECE_BYTES < send.input.length:
            self.tasks.put(partial(self._send_piece, send, start + _PIECE_BYTES))
        else:
            self._comm.finish(self._sends.pop(send.id))

    # The reading thread. It sends nothing, and between packets it waits only for a piece that the peer has
    # posted. So it always comes back for the next packet, and the peer's writer cannot get stuck on it.

    def _read(self) -> None:
        packet = self._reader_staging.buffer("packet", _PACKET.size + _MAX_INLINE_BYTES)
        while True:
            self._transport.wait(self._transport.receive(self._peer, packet, PACKETS))
            self._on_packet(packet, *_PACKET.unpack_from(_native.memory(packet.address, _PACKET.size)))

    def _on_packet(
        self, packet: Span, kind: int, dtype: int, site: int, id: int, length: int, tag_or_offset: int
    ) -> None:
        if kind == _OFFER:
            self._on_offer(_Offer(self._peer, id, length, tag_or_offset, dtype, site))
        elif kind == _ACCEPT:
            send = self._sends[id]
            send.entry.match(self._peer, send.input.length)
            send.entry.moved()
            if dtype:
                self._comm.note_conflict(send, send.id, DTYPES_DIFFER)
            self.tasks.put(partial(self._send_piece, send, 0))
        else:
            self._on_data(packet, id, length, tag_or_offset)

    def _on_data(self, packet: Span, id: int, length: int, start: int) -> None:
        receive = self._receives[id]
        if receive.output.length <= _MAX_INLINE_BYTES:
            piece = packet.slice(_PACKET.size, length)
        else:
            piece = self._reader_staging.buffer("piece", length)
            self._transport.wait(self._transport.receive(self._peer, piece, BULK))
        with self._comm.gate:
            piece.copy_to(receive.output.slice(start, length))
        receive.entry.moved()
        if start + length == receive.output.length:
            self._comm.finish(self._receives.pop(id))
