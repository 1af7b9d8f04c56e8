"""The formats of all families."""

from hangless.importers.logs.formats import (
    _checks,
    _cuda,
    _gloo,
    _hangless,
    _host_memory,
    _kernel,
    _launchers,
    _nccl,
    _nccl2,
    _python,
    _sizes,
    _slurm,
    _spawn,
    _store,
    _torchrun,
    _watchdog,
)

# Of two matches that begin at the same place, the earlier family's is read first. Python's exceptions lead,
# since the others can then take their place.
_FAMILIES = (
    _python,
    _checks,
    _cuda,
    _gloo,
    _hangless,
    _host_memory,
    _kernel,
    _launchers,
    _nccl,
    _nccl2,
    _sizes,
    _slurm,
    _spawn,
    _store,
    _torchrun,
    _watchdog,
)
FORMATS = [entry for module in _FAMILIES for entry in module.FAMILY.formats]
