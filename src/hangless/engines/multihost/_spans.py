"""Sequences of bytes that can be sliced and joined without copying, and buffers to stage them in."""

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
    """A sequence of bytes that may lie in many pieces of memory. It does not keep that memory alive.

    A contiguous piece is `(address, length)`. A strided one is longer, and its third item is the number of
    the tensor's bytes that come before it. `_native.pyi` has the format.
    """

    __slots__ = ("length", "pieces")

    def __init__(self, pieces: list[Piece], length: int) -> None:
        self.pieces = pieces
        self.length = length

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
        """The spans one after another. Contiguous pieces that touch are merged, which can save staging."""
        pieces: list[Piece] = []
        for piece in (piece for span in spans for piece in span.pieces if piece[1]):
            both_are_contiguous = pieces and len(piece) == len(pieces[-1]) == 2
            if both_are_contiguous and sum(pieces[-1]) == piece[0]:
                address, length = pieces[-1]
                pieces[-1] = address, length + piece[1]
            else:
                pieces.append(piece)
        return cls.of(pieces)

    @property
    def address(self) -> int:
        """Where it begins if it is contiguous, and otherwise 0."""
        return self.pieces[0][0] if len(self.pieces) == 1 and len(self.pieces[0]) == 2 else 0

    def slice(self, start: int, length: int) -> Span:
        """Up to `length` bytes from `start` on. What lies beyond the end is left out."""
        length = max(0, min(length, self.length - start))
        left = length
        pieces: list[Piece] = []
        for piece in self.pieces:
            if not left:
                break
            if start < piece[1]:
                taken = min(left, piece[1] - start)
                if len(piece) == 2:
                    pieces.append((piece[0] + start, taken))
                else:
                    pieces.append((piece[0], taken, piece[2] + start, *piece[3:]))
                left -= taken
            start = max(0, start - piece[1])
        return Span(pieces, length)

    def split(self, sizes: Sequence[int]) -> list[Span]:
        """Consecutive slices of these sizes."""
        return [self.slice(end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def copy_to(self, target: Span) -> Span:
        """Copies into a span of the same length, unless that is the same memory. Returns the target."""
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


def span_of(buffer: bytearray) -> Span:
    return Span.at(address_of(buffer), len(buffer))


class Staging:
    """Scratch buffers of our own, one for each named purpose, that are kept for the next call."""

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[int, int, mmap.mmap]] = {}  # The address, the capacity, the owner.

    def buffer(self, purpose: str, length: int) -> Span:
        """A contiguous span of that length. An earlier span for the same purpose is no longer valid."""
        buffer = self._buffers.get(purpose)
        if buffer is None or buffer[1] < length:
            capacity = max(1 << (length - 1).bit_length(), mmap.PAGESIZE)
            # Unlike memory from the heap, a mapping goes back to the system when the group is destroyed.
            pages = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
            buffer = address_of(pages), capacity, pages
            self._buffers[purpose] = buffer
        return Span.at(buffer[0], length)

    def contiguous(self, purpose: str, span: Span) -> Span:
        """The span itself if it is contiguous, and otherwise a copy that is."""
        return span if span.address else span.copy_to(self.buffer(purpose, span.length))

    @property
    def size(self) -> int:
        """The bytes that all its buffers take."""
        return sum(capacity for _, capacity, _ in self._buffers.values())
