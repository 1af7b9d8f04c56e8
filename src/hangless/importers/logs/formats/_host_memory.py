"""What torch raises when a host runs out of memory, or a DataLoader worker fails.

Sources: torch/csrc/DataLoader.cpp, torch/_utils.py and c10/core/impl/alloc_cpu.cpp.
"""

from __future__ import annotations

from hangless.importers.logs._events import Meaning, Role
from hangless.importers.logs.formats._family import Family
from hangless.importers.logs.formats._raised import add_exception_text
from hangless.record._verdict import Area, Cause

FAMILY = Family()

OUT_OF_HOST_MEMORY = Meaning(
    Role.FAULT,
    Cause.RAISED,
    Area.SETUP,
    "Give the job more host memory, or use less: fewer DataLoader workers, or less data in each rank.",
    is_host_fault=True,
)
_NO_SHARED_MEMORY = Meaning(
    Role.FAULT,
    Cause.RAISED,
    Area.SETUP,
    "Enlarge /dev/shm, as with docker's --shm-size, or use fewer DataLoader workers.",
    is_host_fault=True,
)
_WORKER_RAISED = Meaning(
    Role.FAULT,
    Cause.RAISED,
    advice="The worker's own traceback follows in the log. Look at the sample it read.",
)
_KILLED = r"DataLoader worker \(pid \d+\) is killed by signal: "

add_exception_text(
    FAMILY,
    rf"{_KILLED}Killed",
    OUT_OF_HOST_MEMORY,
    "lost a DataLoader worker to SIGKILL, a sign that the host ran out of memory",
)
add_exception_text(
    FAMILY,
    rf"{_KILLED}Bus error",
    _NO_SHARED_MEMORY,
    "lost a DataLoader worker to a bus error, a sign of too little shared memory",
)
add_exception_text(
    FAMILY,
    r"Caught (?P<name>\w{1,80}) in DataLoader worker process",
    _WORKER_RAISED,
    "raised {name} in a DataLoader worker",
    "DataLoader",
)
add_exception_text(
    FAMILY,
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    OUT_OF_HOST_MEMORY,
    "ran out of memory on its host",
)
