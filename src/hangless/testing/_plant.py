"""`plant`: counts a rank's calls on a group, and makes a fault happen before the chosen one."""

from __future__ import annotations

import functools
import operator
import signal
import threading
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from hangless.c10d._process_group import ProcessGroupHangless, our_process_group
from hangless.compat._runtime import hide_from_compiler
from hangless.record._snapshot import POINT_TO_POINT
from hangless.record._verdict import Cause
from hangless.testing._effects import EFFECTS, INTERRUPTED
from hangless.testing._messages import FaultFired, PlantedFault
from hangless.testing._this_process import current_worker

_FATAL = (Cause.DIED, Cause.EXITED, Cause.RAISED, Cause.FROZEN)
_FOUND_BY_TIMEOUT = (Cause.ABSENT, Cause.FROZEN, Cause.DEADLOCK)  # The last only if it cannot be proven.
_NEED_PEERS = (Cause.MISMATCH, Cause.ABSENT)
_lock = threading.Lock()


def plant(
    fault: Cause | str, *, rank: int, operation: int = 1, group: dist.ProcessGroup | None = None
) -> None:
    """Makes `fault` happen on global rank `rank`, just before its `operation`-th call on `group` from now.

    `fault` is a cause, or "interrupted" for Ctrl-C. Collectives, sends and receives all count. Every rank of
    the group may call this; only `rank` must.
    """
    name = _checked_fault(fault)
    rank, operation = _whole_number("rank", rank), _whole_number("operation", operation)
    front = our_process_group(group, "testing.plant")
    ours = front._group
    if rank not in ours.membership.members:
        members = list(ours.membership.members)
        raise _bad(f"rank must be one of the group's global ranks, {members}, not {rank}")
    if operation < 1:
        raise _bad(f"operation counts from 1, the next call, so it cannot be {operation}")
    if name in _NEED_PEERS and ours.size == 1:
        raise _bad(f"{name!r} takes a group of at least two ranks")
    is_here = rank == ours.context.rank
    if is_here and name == INTERRUPTED and signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        raise _bad(f"{name!r} needs Python's own handler for SIGINT, and this process has another or none")
    planted = PlantedFault(name, rank, operation, ours.label, f"{ours.context.info.name}/{ours.membership.key}")
    if is_here:
        _Trap.on(front).add(planted)
    if worker := current_worker():
        worker.plants[planted] = lambda: _Trap.on(front).remove(planted)


def _bad(text: str) -> ValueError:
    return ValueError(f"hangless.testing.plant: {text}")


def _checked_fault(fault: object) -> str:
    name = fault.value if isinstance(fault, Cause) else fault
    if isinstance(name, str) and name in EFFECTS:
        return name
    is_cause = name in [cause.value for cause in Cause]
    problem = f"no rank can bring about {name!r}" if is_cause else f"there is no fault {name!r}"
    raise _bad(f"{problem}. Choose from {', '.join(EFFECTS)}.")


def _whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"hangless.testing.plant: {name} must be an integer, not {value!r}")
    return operator.index(value)


def _can_fire(fault: str, call: str) -> bool:
    if fault == Cause.MISMATCH:  # A collective in place of a send or receive would be a deadlock.
        return call not in POINT_TO_POINT
    return fault != INTERRUPTED or threading.current_thread() is threading.main_thread()


@dataclass
class _Trap:
    """Shadows `_run` on one group's objects while it has plants, so that no other call pays for them."""

    front: ProcessGroupHangless
    calls_left: dict[PlantedFault, int]

    @classmethod
    def on(cls, front: ProcessGroupHangless) -> _Trap:
        shadow = vars(front).get("_run")
        return shadow.args[0] if shadow else cls(front, {})

    def add(self, planted: PlantedFault) -> None:
        with _lock:
            self.calls_left[planted] = planted.operation
            self.front._group.allows_shortcut = False
            for face in self._faces():
                vars(face)["_run"] = functools.partial(_Trap._run, self, face)

    def remove(self, planted: PlantedFault) -> None:
        with _lock:
            self._remove(planted)

    def _remove(self, planted: PlantedFault) -> None:
        self.calls_left.pop(planted, None)
        if not self.calls_left:
            group = self.front._group
            group.allows_shortcut = group.settings.call_sites == "off"
            for face in self._faces():
                vars(face).pop("_run", None)

    def _faces(self) -> tuple[object, ...]:
        return self.front, self.front._backend  # Calls through torch's dispatcher reach the second.

    def _run(self, face: Any, call: str, *args: Any) -> Any:
        group = self.front._group
        if not group.context.forked and (due := self._count(call)):
            if worker := current_worker():
                delay = group.timeout_ns / 1e9 if due.fault in _FOUND_BY_TIMEOUT else 0
                worker.send_fault_fired(FaultFired(due, due.fault in _FATAL, delay))
            EFFECTS[due.fault](self.front, call)
        return type(face)._run(face, call, *args)

    def _count(self, call: str) -> PlantedFault | None:
        with _lock:
            self.calls_left = {planted: left - 1 for planted, left in self.calls_left.items()}
            for planted, left in self.calls_left.items():
                if left <= 0 and _can_fire(planted.fault, call):
                    self._remove(planted)
                    return planted
        return None


hide_from_compiler(_Trap)
