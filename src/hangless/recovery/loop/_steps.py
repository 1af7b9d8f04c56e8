"""The iterable that `hangless.steps` returns to a job that keeps snapshots."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hangless.recovery._messages import Progress
from hangless.recovery.loop._breaks import is_breaking, loop_frame
from hangless.recovery.loop._connection import KeeperConnection
from hangless.recovery.loop._restore import restore
from hangless.recovery.loop._snapshots import SnapshotTaker
from hangless.recovery.state._generators import restore_generators
from hangless.recovery.state._objects import Objects

_said: set[str] = set()


def plain_range(total: int, why: str) -> range:
    """The loop without snapshots. The first rank says why, once."""
    if why not in _said and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        _said.add(why)
        logging.getLogger("hangless").warning(f"hangless: {why}")
    return range(total)


def second_loop(total: int) -> range:
    return plain_range(
        total,
        "only the first loop over steps() keeps snapshots, so this one is a plain range. "
        "After a fault, the job goes on from the end of the first.",
    )


class Steps:
    """The numbers of the steps that are left. Making it restores the objects.

    It is no iterator itself. The `for` statement is then the only owner of the iterator, and closes that when
    the loop is left, even if the program keeps this object in a variable.
    """

    def __init__(
        self,
        total: int,
        objects: Objects,
        keeper: KeeperConnection,
        progress: Progress,
        taker: SnapshotTaker,
        on_end: Callable[[bool], None],
    ) -> None:
        """`on_end` is called when the loop has been left, with whether that was on purpose."""
        start = keeper.start
        self._total = total
        self._first = start.step if start else 0
        self._left = range(0) if start and start.is_over else range(self._first, total)
        self._keeper = keeper
        self._progress = progress
        self._taker = taker
        self._on_end = on_end
        self._generators: dict[str, Any] | None = restore(keeper, start, objects, total) if start else None
        self._has_begun = False
        self._pid = os.getpid()

    def __len__(self) -> int:
        return len(self._left)

    def __iter__(self) -> Iterator[int]:
        if self._has_begun:
            yield from second_loop(self._total)
            return
        self._has_begun = True
        # Only the code is kept. The frame would keep the program's variables alive, and this iterator too.
        loop_code = getattr(loop_frame(sys._getframe().f_back), "f_code", None)
        step = self._first
        is_on_purpose = False
        try:
            # As late as can be: set-up code draws from them, and so does making a loader's iterator.
            if self._generators:
                restore_generators(self._generators)
            self._taker.begin(step)
            for step in self._left:
                if step > self._first:
                    self._taker.before_step(step)
                self._progress.write(step)
                yield step
            is_on_purpose = True
            self._end(self._total if self._left else step, is_over=False)
        except GeneratorExit:
            closer = loop_frame(sys._getframe().f_back)
            if os.getpid() == self._pid and closer and closer.f_code is loop_code and is_breaking(closer):
                is_on_purpose = True
                self._end(step, is_over=True)
            raise
        finally:
            if os.getpid() == self._pid:  # A forked child has no part in the snapshots.
                self._taker.close()
                self._on_end(is_on_purpose and bool(self._left))
                self._keeper.close()

    def _end(self, step: int, *, is_over: bool) -> None:
        self._progress.write(step, has_ended=True)
        if self._left:
            self._taker.at_end(step, is_over=is_over)
