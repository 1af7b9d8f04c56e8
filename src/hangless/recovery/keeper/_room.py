"""Whether a host has the memory for its ranks' snapshots."""

from __future__ import annotations

from collections.abc import Sequence

from hangless.diagnosis._text import plural
from hangless.recovery.keeper._slots import Slots
from hangless.system._memory import available_memory


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"


def lack_of_room(sizes: Sequence[int], slots: Slots, *, has_mirror: bool) -> str:
    """Says why snapshots of these sizes, one for each rank, do not fit. It is empty if they do.

    It must be asked beforehand. The kernel does not refuse such memory, but kills a process to get it.
    """
    needed = sum(sizes) * (4 if has_mirror else 2)
    # In this order, so that what another rank allocates meanwhile cannot be missed in both.
    room = available_memory() + slots.allocated()
    if needed <= room:
        return ""
    copies = "two copies, and two of another host's" if has_mirror else "two copies"
    return (
        f"snapshots do not fit into this host's memory. The state of {plural(len(sizes), 'rank')} takes "
        f"{size_text(sum(sizes))}, so {copies} need {size_text(needed)}, and {size_text(room)} are free."
    )
