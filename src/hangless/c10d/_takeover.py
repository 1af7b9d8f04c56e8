"""The takeover: makes a group of ours where the program asks for a backend that `HANGLESS_TAKEOVER` names.

The group keeps the stock backend's name, so that code which branches on that name works unchanged.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from hangless._options import TAKEOVER, Options, backends_to_take_over
from hangless.c10d import NAME
from hangless.compat import _cuda, _world
from hangless.group._takeover import Takeover


class TakeoverRequest(NamedTuple):
    """Passed to torch as a group's options, which carries the takeover through to `create_process_group`."""

    options: Any
    takeover: Takeover


def _takeover_of(backend: str) -> Takeover | None:
    """The takeover for a group of this `backend`, or None. It is taken over on all its devices or on none."""
    wanted = backends_to_take_over(os.environ.get(TAKEOVER, ""))
    by_device = _world.backends_by_device(backend)
    if not by_device or not wanted.issuperset(by_device.values()):
        return None
    if "nccl" in by_device.values():
        can_run_nccl = by_device.get("cuda") == "nccl" and _cuda.has_gpus()
        if not can_run_nccl:
            return None  # Torch has the right error for that.
    return Takeover(backend, by_device)


def is_taken_over(backend: str) -> bool:
    return _takeover_of(backend) is not None


def new_group(
    create: Callable[..., Any], create_stock_group: Callable[..., Any], *args: Any, **named: Any
) -> Any:
    """Calls `create`, torch's `_new_process_group_helper`, with our backend in place of one taken over.

    Any other group is left to `create_stock_group`.
    """
    call = inspect.signature(create).bind(*args, **named)
    takeover = _takeover_of(call.arguments["backend"])
    if takeover is None:
        return create_stock_group(*args, **named)
    options = call.arguments.get("backend_options")
    if not isinstance(options, Options) and not _cuda.is_nccl_options(options):
        options = None  # Gloo's options mean nothing to our engines.
    call.arguments.update(backend=NAME, backend_options=TakeoverRequest(options, takeover))
    group, store = create(*call.args, **call.kwargs)
    if hasattr(type(group), "_is_hangless"):  # A rank outside the group gets a placeholder.
        _world.name_backends(group, takeover.backend, takeover.by_device)
    return group, store
