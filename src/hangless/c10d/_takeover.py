"""Serves the stock backends that `HANGLESS_TAKEOVER` names, under their own names."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from hangless._options import TAKEOVER, Options, backends_to_take_over
from hangless.c10d import NAME
from hangless.compat import _cuda, _world
from hangless.group._takeover import Takeover


class Taken(NamedTuple):
    """Passed to torch as a group's options, and so back to us."""

    options: Any
    takeover: Takeover


def _takeover_of(backend: str) -> Takeover | None:
    """A group is taken over whole or not at all."""
    wanted = backends_to_take_over(os.environ.get(TAKEOVER, ""))
    by_device = _world.backends_by_device(backend)
    if not by_device or not wanted.issuperset(by_device.values()):
        return None
    if "nccl" in by_device.values() and (by_device.get("cuda") != "nccl" or not _cuda.has_gpus()):
        return None  # Torch has the right error for it.
    return Takeover(backend, by_device)


def new_group(create: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Stands in for torch's `create`, through which every group is made."""
    call = inspect.signature(create).bind(*args, **named)
    takeover = _takeover_of(call.arguments["backend"])
    if takeover is None:
        return create(*args, **named)
    options = call.arguments.get("backend_options")
    options = options if isinstance(options, Options) or _cuda.is_nccl_options(options) else None
    call.arguments.update(backend=NAME, backend_options=Taken(options, takeover))
    group, store = create(*call.args, **call.kwargs)
    if hasattr(type(group), "_is_hangless"):
        _world.name_backends(group, takeover.backend, takeover.by_device)
    return group, store
