"""Bounds torch's connecting to the store in `init_process_group`, before any backend is called."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from hangless._options import Options, resolve
from hangless.c10d import NAME
from hangless.c10d._takeover import is_taken_over
from hangless.group.rendezvous import _store_server


def create_store(create: Callable[..., Any], backend: str, *args: Any, **named: Any) -> Any:
    """Calls `create`, torch's `_create_c10d_store`, for a default group of this backend."""
    given = inspect.signature(create).bind(*args, **named).arguments
    is_on_rank_0 = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    is_server = is_on_rank_0 and given["rank"] == 0  # It waits for the others, with a timeout.
    if is_server or not (NAME in backend or is_taken_over(backend)):
        return create(*args, **named)
    address = _store_server.Address(given["hostname"], given["port"])
    timeout = resolve(Options(), warn=False).timeout or given["timeout"]
    return _store_server.connect(partial(create, *args, **named), address, timeout, is_on_rank_0=is_on_rank_0)
