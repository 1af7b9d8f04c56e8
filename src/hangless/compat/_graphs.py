"""Sees when `torch.cuda.CUDAGraph` captures and replays, and keeps queries from ruining any capture."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, TypeVar

import torch

from hangless.compat import _libraries, _patches
from hangless.compat._runtime import hide_from_compiler
from hangless.system._locks import process_lock

_Replayer = TypeVar("_Replayer", bound=Callable[[Callable[[], Any]], Any])

_MAX_CAPTURES_KEPT = 10_000
_RELAXED_MODE = 2  # Of `cudaStreamCaptureMode`.
# The attribute of a graph that holds its replayer. A graph without calls of ours has none.
_REPLAYER = "_hangless_replayer"


@contextlib.contextmanager
def safe_to_query(device: int) -> Iterator[None]:
    """A block in which this thread may query events, whichever library is capturing a graph meanwhile.

    By default CUDA refuses such a query, and the capture fails too. No stream that we know of need be the
    capturing one, so asking the streams would not be enough.
    """
    exchange = _libraries.function("cudaThreadExchangeStreamCaptureMode", may_block=False)
    mode = ctypes.c_int(_RELAXED_MODE)
    with torch.cuda.device(device):  # On a new thread, CUDA would otherwise make a context on GPU 0.
        was_exchanged = exchange is not None and exchange(ctypes.byref(mode)) == 0
        try:
            yield
        finally:
            if exchange and was_exchanged:
                exchange(ctypes.byref(mode))


class Captures:
    """The captures that `torch.cuda.CUDAGraph` makes in this process."""

    def __init__(self) -> None:
        self.lock = process_lock()
        """Guards the fields. Whoever queries events holds it meanwhile, so that no capture can begin."""
        self.under_way: dict[Any, int] = {}
        """The graphs that are being captured, each with the thread that began that."""
        self._edges: list[int] = []
        """When capturing began and when it ended, in turn, in nanoseconds on the wall clock."""

    def were_under_way_at(self, time_ns: float) -> bool:
        return bisect.bisect(self._edges, time_ns) % 2 == 1

    def replayer(self, make: Callable[[], _Replayer]) -> _Replayer | None:
        """The replayer of the graph that this thread's calls go into. None if torch does not capture it.

        `make` makes it at first need. Each replay of the graph then calls it with the function that replays.
        """
        with self.lock:
            own = [graph for graph, thread in self.under_way.items() if thread == get_ident()]
            graphs = own or list(self.under_way)  # A backward pass is captured on autograd's thread.
            if len(graphs) != 1:
                return None
            return vars(graphs[0]).setdefault(_REPLAYER, make())  # type: ignore[no-any-return]

    def wrap_begin(self, capture_begin: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(capture_begin)
        def begin(graph: Any, *args: Any, **named: Any) -> Any:
            with self.lock:  # Waits for a query that has begun.
                if not self.under_way:
                    self._edges = [*self._edges[-2 * _MAX_CAPTURES_KEPT :], time.time_ns()]
                self.under_way[graph] = get_ident()
            try:
                result = capture_begin(graph, *args, **named)
            except BaseException:
                self._note_end(graph)
                raise
            vars(graph).pop(_REPLAYER, None)  # That of an earlier capture.
            return result

        return begin

    def wrap_end(self, capture_end: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(capture_end)
        def end(graph: Any, *args: Any, **named: Any) -> Any:
            try:
                return capture_end(graph, *args, **named)
            finally:
                self._note_end(graph)

        return end

    def _note_end(self, graph: Any) -> None:
        with self.lock:
            # The capture may have begun before the patch was made, or not at all.
            if self.under_way.pop(graph, None) and not self.under_way:
                self._edges.append(time.time_ns())


def _wrap_replay(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def replay(graph: Any, *args: Any, **named: Any) -> Any:
        replayer = getattr(graph, _REPLAYER, None)
        if replayer is None:
            return original(graph, *args, **named)
        return replayer(functools.partial(original, graph, *args, **named))

    hide_from_compiler(replay)
    return replay


@functools.cache
def captures() -> Captures:
    """The process's one `Captures`. The first call patches `CUDAGraph` to feed it."""
    seen = Captures()
    _patches.CAPTURE_BEGIN.install(seen.wrap_begin(_patches.CAPTURE_BEGIN.current()))
    _patches.CAPTURE_END.install(seen.wrap_end(_patches.CAPTURE_END.current()))
    _patches.REPLAY.install(_wrap_replay(_patches.REPLAY.current()))
    return seen
