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
from hangless.system._locks import process_lock
from hangless.testing._effects import EFFECTS, INTERRUPTED
from hangless.testing._messages import FaultFired, PlantedFault
from hangless.testing._this_process import current_worker

# Faults after which the rank takes no further part in the test.
_FATAL = (Cause.DIED, Cause.EXITED, Cause.RAISED, Cause.FROZEN)
# Faults whose verdict may come only at the group's timeout. A deadlock does if it cannot be proved.
_FOUND_BY_TIMEOUT = (Cause.ABSENT, Cause.FROZEN, Cause.DEADLOCK)
_NEED_PEERS = (Cause.MISMATCH, Cause.ABSENT)
# Guards `calls_left` of every `_Interceptor` and the `_run` that it installs, since any thread may make
# calls. It is not held while a fault fires, which may block for long.
_lock = process_lock()


def plant(
    fault: Cause | str, *, rank: int, operation: int = 1, group: dist.ProcessGroup | None = None
) -> None:
    """Makes `fault` happen on global rank `rank`, just before its `operation`-th call on `group` from now.

    `fault` is a cause, or "interrupted" for Ctrl-C. Collectives, sends and receives all count. Every rank of
    the group may call this; only `rank` must.
    """
    name = _checked_fault(fault)
    rank = _checked_integer("rank", rank)
    operation = _checked_integer("operation", operation)
    process_group = our_process_group(group, "testing.plant")
    inner_group = process_group._group
    if rank not in inner_group.membership.members:
        members = list(inner_group.membership.members)
        raise _argument_error(f"rank must be one of the group's global ranks, {members}, not {rank}")
    if operation < 1:
        raise _argument_error(f"operation counts from 1, the next call, so it cannot be {operation}")
    if name in _NEED_PEERS and inner_group.size == 1:
        raise _argument_error(f"{name!r} takes a group of at least two ranks")
    is_here = rank == inner_group.context.rank
    if is_here and name == INTERRUPTED and signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        raise _argument_error(
            f"{name!r} needs Python's own handler for SIGINT, and this process has another or none"
        )
    group_key = f"{inner_group.context.info.name}/{inner_group.membership.key}"
    planted = PlantedFault(name, rank, operation, inner_group.label, group_key)
    if is_here:
        _Interceptor.on(process_group).add(planted)
    if worker := current_worker():  # Any rank that knows of the fault can report that it never fired.
        worker.plants[planted] = lambda: _Interceptor.on(process_group).remove(planted)


def _argument_error(text: str) -> ValueError:
    return ValueError(f"hangless.testing.plant: {text}")


def _checked_fault(fault: object) -> str:
    """The fault's key in `EFFECTS`. Raises ValueError if it cannot be planted."""
    name = fault.value if isinstance(fault, Cause) else fault
    if isinstance(name, str) and name in EFFECTS:
        return name
    is_cause = name in [cause.value for cause in Cause]
    problem = f"no rank can bring about {name!r}" if is_cause else f"there is no fault {name!r}"
    raise _argument_error(f"{problem}. Choose from {', '.join(EFFECTS)}.")


def _checked_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"hangless.testing.plant: {name} must be an integer, not {value!r}")
    return operator.index(value)


def _can_fire(fault: str, call: str) -> bool:
    """Whether a fault that is due can happen before this call. If not, it waits for the next one."""
    if fault == Cause.MISMATCH:  # A collective in place of a send or receive would be a deadlock.
        return call not in POINT_TO_POINT
    return fault != INTERRUPTED or threading.current_thread() is threading.main_thread()


@dataclass
class _Interceptor:
    """Counts the calls on one process group while it has planted faults, and fires those that are due.

    It shadows `CallRunner._run` by name, with an attribute on the instance, so that other groups pay
    nothing. Renaming that method, or adding a call that bypasses it, would keep faults from firing.

    `CallRunner._run` skips exactly three frames before it looks for the user's call site. The interceptor's
    `_run` is one frame more, which is harmless only because the search goes on past the frames of hangless.
    """

    process_group: ProcessGroupHangless
    calls_left: dict[PlantedFault, int]  # For each fault, how many more calls until it is due.

    @classmethod
    def on(cls, process_group: ProcessGroupHangless) -> _Interceptor:
        """The group's interceptor, or a new one that `add` will install."""
        shadow = vars(process_group).get("_run")
        return shadow.args[0] if shadow else cls(process_group, {})

    def add(self, planted: PlantedFault) -> None:
        with _lock:
            self.calls_left[planted] = planted.operation
            self.process_group._group.allows_shortcut = False  # The shortcuts bypass `_run`.
            for target in self._targets():
                vars(target)["_run"] = functools.partial(_Interceptor._run, self, target)

    def remove(self, planted: PlantedFault) -> None:
        with _lock:
            self._remove(planted)

    def _remove(self, planted: PlantedFault) -> None:
        """Remove a fault, and with the last one the interceptor. The caller holds `_lock`."""
        self.calls_left.pop(planted, None)
        if not self.calls_left:
            self.process_group._group.allows_shortcut = True
            for target in self._targets():
                vars(target).pop("_run", None)

    def _targets(self) -> tuple[object, ...]:
        """The objects whose `_run` is shadowed. Calls through torch's dispatcher reach the second."""
        return self.process_group, self.process_group._backend

    def _run(self, target: Any, call: str, *args: Any) -> Any:
        """Fire a fault if one is due, then make the call. A forked child fires none."""
        group = self.process_group._group
        due = None if group.context.forked else self._count(call)
        if due:
            if worker := current_worker():
                delay = group.timeout_ns / 1e9 if due.fault in _FOUND_BY_TIMEOUT else 0
                worker.send_fault_fired(FaultFired(due, due.fault in _FATAL, delay))
            EFFECTS[due.fault](self.process_group, call)
        return type(target)._run(target, call, *args)

    def _count(self, call: str) -> PlantedFault | None:
        """Count this call, and take out the first fault that is due and can fire."""
        with _lock:
            self.calls_left = {planted: left - 1 for planted, left in self.calls_left.items()}
            for planted, left in self.calls_left.items():
                if left <= 0 and _can_fire(planted.fault, call):
                    self._remove(planted)
                    return planted
        return None


hide_from_compiler(_Interceptor)
