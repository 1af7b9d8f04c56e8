"""Sends and receives between hosts. Each pair of ranks in use has a reading and a writing thread.

  OFFER    sender to receiver: tag and size
  ACCEPT   receiver to sender: a receive has taken that offer
  DATA     sender to receiver: the next piece, behind the packet if it is small, else in a transfer of its own

Neither call ends before both know of the match. So however long a packet takes, a send never looks
as if it waited for a receive that is over, and no deadlock is seen where there is none.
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
from hangless.record._layout import NO_PEER, SEND

_T = TypeVar("_T")
_OFFER, _ACCEPT, _DATA = range(3)
_PACKET = struct.Struct("<QQqq")  # Type, the send's id, a length, and the tag or an offset.
_MAX_INLINE_BYTES = 32 * 1024
_PIECE_BYTES = 2 * 2**20


class _Offer(NamedTuple):
    sender: int
    id: int
    length: int
    tag: int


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
    def depart(self, rank: int, /) -> None: ...


class Messages:
    def __init__(self, comm: MessageOwner) -> None:
        self._comm = comm
        self._channels: dict[int, _Channel] = {}
        self._unmatched: dict[int, list[Plan]] = {}  # Both by tag, oldest first.
        self._offers: dict[int, list[_Offer]] = {}
        self._to_self: dict[int, Plan] = {}

    def _channel(self, peer: int) -> _Channel:
        if peer not in self._channels:
            self._channels[peer] = _Channel(self._comm, peer, self._on_offer)
        return self._channels[peer]

    def add(self, call: Plan) -> None:
        """Hold the lock."""
        rank = self._comm.rank
        for peer in range(self._comm.size) if call.peer == NO_PEER else (call.peer,):
            if peer != rank and (error := self._channel(peer).error) and call.peer == peer:
                call.error = error
        if call.kind != SEND:
            if offer := _take(self._offers, call.facts.tag, partial(_wants, call)):
                self._match(call, offer)
            else:
                self._unmatched.setdefault(call.facts.tag, []).append(call)
        elif call.peer == rank:
            self._to_self[call.id] = call
            self._on_offer(_Offer(rank, call.id, call.input.length, call.facts.tag))
        else:
            self._channels[call.peer].offer(call)

    def _on_offer(self, offer: _Offer) -> None:
        with self._comm.lock:
            if call := _take(self._unmatched, offer.tag, partial(_wants, offer=offer)):
                self._match(call, offer)
            else:
                self._offers.setdefault(offer.tag, []).append(offer)

    def _match(self, receive: Plan, offer: _Offer) -> None:
        comm, receive.peer = self._comm, offer.sender
        receive.entry.match(offer.sender, offer.length)
        if offer.length > receive.output.length:
            comm.refuse(receive)
            return
        receive.output = receive.output.cut(0, offer.length)
        if offer.sender == comm.rank:
            send = self._to_self.pop(offer.id)
            send.entry.match(comm.rank, offer.length)
            send.input.copy_to(receive.output)
            comm.finish(receive)
            comm.finish(send)
        else:
            self._channels[offer.sender].accept(receive, offer)

    def stop(self) -> None:
        self._unmatched.clear()
        for channel in self._channels.values():
            channel.tasks.put(None)


def _wants(receive: Plan, offer: _Offer) -> bool:
    return receive.peer in (offer.sender, NO_PEER)


def _take(by_tag: dict[int, list[_T]], tag: int, fits: Callable[[_T], bool]) -> _T | None:
    for index, candidate in enumerate(by_tag.get(tag, ())):
        if fits(candidate):
            del by_tag[tag][index]
            if not by_tag[tag]:
                del by_tag[tag]
            return candidate
    return None


class _Channel:
    def __init__(self, comm: MessageOwner, peer: int, on_offer: Callable[[_Offer], None]) -> None:
        self._comm, self._transport, self._peer, self._on_offer = comm, comm.transport, peer, on_offer
        self.error = self._trouble = ""
        self._threads = 2
        self.tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._sends: dict[int, Plan] = {}
        self._receives: dict[int, Plan] = {}
        self._inward, self._outward = Staging(), Staging()
        comm.start_thread("reader", partial(self._serve, self._read))
        comm.start_thread("writer", partial(self._serve, self._write))

    def offer(self, send: Plan) -> None:
        self._sends[send.id] = send
        self.tasks.put(partial(self._post, _OFFER, send.id, send.input.length, send.facts.tag))

    def accept(self, receive: Plan, offer: _Offer) -> None:
        self._receives[offer.id], receive.error = receive, self.error
        self.tasks.put(partial(self._post, _ACCEPT, offer.id))

    def _serve(self, loop: Callable[[], None]) -> None:
        comm = self._comm
        try:
            loop()
        except TransportError as error:
            self._trouble = self._trouble or str(error)
            self.tasks.put(None)
        with comm.lock:
            self._threads -= 1
            if not self._threads:  # Until then, the other thread may have a call's last bytes in hand.
                self.error = self._trouble
                for call in comm.pending():
                    if call.is_message and call.peer == self._peer:
                        call.error = self.error
                comm.depart(self._peer)

    # The writing thread.

    def _write(self) -> None:
        while task := self.tasks.get():
            task()

    def _post(
        self, kind: int, id: int, length: int = 0, tag_or_offset: int = 0, inline: Span = EMPTY
    ) -> None:
        packet = self._outward.take("packet", _PACKET.size + inline.length)
        _PACKET.pack_into(_native.memory(packet.address, packet.length), 0, kind, id, length, tag_or_offset)
        if inline.length:
            with self._comm.gate:
                inline.copy_to(packet.cut(_PACKET.size, inline.length))
        self._transport.wait(self._transport.send(self._peer, packet, PACKETS))

    def _stream(self, send: Plan, start: int) -> None:
        """One piece at a time, so that a long message delays nothing else."""
        if send.input.length <= _MAX_INLINE_BYTES:
            self._post(_DATA, send.id, send.input.length, 0, send.input)
            self._comm.finish(self._sends.pop(send.id))
            return
        with self._comm.gate:
            piece = self._outward.flat("piece", send.input.cut(start, _PIECE_BYTES))
            transfer = self._transport.send(self._peer, piece, BULK)
        self._post(_DATA, send.id, piece.length, start)
        self._transport.wait(transfer)
        send.entry.moved()
        if start + _PIECE_BYTES < send.input.length:
            self.tasks.put(partial(self._stream, send, start + _PIECE_BYTES))
        else:
            self._comm.finish(self._sends.pop(send.id))

    # The reading thread. It waits only for what the peer has posted, so the peer's writer never sticks.

    def _read(self) -> None:
        packet = self._inward.take("packet", _PACKET.size + _MAX_INLINE_BYTES)
        while True:
            self._transport.wait(self._transport.receive(self._peer, packet, PACKETS))
            self._on_packet(packet, *_PACKET.unpack_from(_native.memory(packet.address, _PACKET.size)))

    def _on_packet(self, packet: Span, kind: int, id: int, length: int, tag_or_offset: int) -> None:
        if kind == _OFFER:
            self._on_offer(_Offer(self._peer, id, length, tag_or_offset))
        elif kind == _ACCEPT:
            send = self._sends[id]
            send.entry.match(self._peer, send.input.length)
            send.entry.moved()
            self.tasks.put(partial(self._stream, send, 0))
        else:
            self._on_data(packet, id, length, tag_or_offset)

    def _on_data(self, packet: Span, id: int, length: int, start: int) -> None:
        receive = self._receives[id]
        is_inline = receive.output.length <= _MAX_INLINE_BYTES
        piece = packet.cut(_PACKET.size, length) if is_inline else self._inward.take("piece", length)
        if not is_inline:
            self._transport.wait(self._transport.receive(self._peer, piece, BULK))
        with self._comm.gate:
            piece.copy_to(receive.output.cut(start, length))
        receive.entry.moved()
        if start + length == receive.output.length:
            self._comm.finish(self._receives.pop(id))
