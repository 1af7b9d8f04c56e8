"""Runs of bytes that may lie in many pieces, as the native copy loops take them."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from hangless import _native

if TYPE_CHECKING:
    from hangless._native import Piece, View


class Span:
    __slots__ = ("length", "pieces")

    def __init__(self, pieces: list[Piece], length: int) -> None:
        self.pieces, self.length = pieces, length

    @classmethod
    def of(cls, view: View) -> Span:
        if isinstance(view, tuple):
            return cls([view], view[1])
        pieces = [piece for piece in view or () if piece[1]]
        return cls(pieces, sum(piece[1] for piece in pieces))

    @classmethod
    def at(cls, address: int, length: int) -> Span:
        return cls([(address, length)], length)

    @classmethod
    def joined(cls, spans: Iterable[Span]) -> Span:
        pieces: list[Piece] = []
        for piece in (piece for span in spans for piece in span.pieces if piece[1]):
            if pieces and len(piece) == len(pieces[-1]) == 2 and sum(pieces[-1]) == piece[0]:
                pieces[-1] = pieces[-1][0], pieces[-1][1] + piece[1]
            else:
                pieces.append(piece)
        return cls.of(pieces)

    @property
    def address(self) -> int:
        """0 unless it is contiguous."""
        return self.pieces[0][0] if len(self.pieces) == 1 and len(self.pieces[0]) == 2 else 0

    def cut(self, start: int, length: int) -> Span:
        """As with a slice, what lies beyond the end is left out."""
        left = length = max(0, min(length, self.length - start))
        pieces: list[Piece] = []
        for piece in self.pieces:
            if not left:
                break
            if start < piece[1]:
                taken = min(left, piece[1] - start)
                flat = len(piece) == 2
                pieces.append(
                    (piece[0] + start, taken) if flat else (piece[0], taken, piece[2] + start, *piece[3:])
                )
                left -= taken
            start = max(0, start - piece[1])
        return Span(pieces, length)

    def split(self, sizes: Sequence[int]) -> list[Span]:
        return [self.cut(end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def copy_to(self, target: Span) -> Span:
        if self.length and self.pieces != target.pieces:
            _native.copy(self.pieces, target.pieces)
        return target

    def overlaps(self, other: Span) -> bool:
        return _native.overlap(self.pieces, other.pieces)

    def overlaps_itself(self) -> bool:
        return len(self.pieces) > 1 and _native.overlap(self.pieces, None)


EMPTY = Span([], 0)


def address_of(buffer: bytearray | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Staging:
    """Buffers of our own, one for each purpose, that are kept for the next call."""

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[int, int, mmap.mmap]] = {}

    def take(self, purpose: str, length: int) -> Span:
        buffer = self._buffers.get(purpose)
        if buffer is None or buffer[1] < length:
            room = max(1 << (length - 1).bit_length(), mmap.PAGESIZE)
            pages = mmap.mmap(-1, room, mmap.MAP_PRIVATE)  # Unlike the heap, given back with the group.
            buffer = self._buffers[purpose] = address_of(pages), room, pages
        return Span.at(buffer[0], length)

    def flat(self, purpose: str, span: Span) -> Span:
        """The span itself if it is contiguous, else a copy."""
        return span if span.address else span.copy_to(self.take(purpose, span.length))

    @property
    def size(self) -> int:
        return sum(room for _, room, _ in self._buffers.values())
