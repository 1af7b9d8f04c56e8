"""Runs inside every `import torch`, so it imports nothing heavy and never raises."""

from __future__ import annotations

import atexit
import functools
import sys
import warnings
from collections.abc import Callable, KeysView
from datetime import timedelta
from typing import Any

NAME = "hangless"


class _UnlistedPlugins(dict[str, Any]):
    """Torch's table of third-party backends, answering `keys()` as if we were not in it.

    Up to 2.13, a "cpu:gloo" group gets no default backend when that answer is not empty.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != NAME.upper()}.keys()


def _create(backend_options: Any, pg_options: Any) -> Any:
    from hangless.c10d._create import create_process_group

    return create_process_group(backend_options, pg_options)


def _at_exit() -> None:
    if process := sys.modules.get("hangless.group._process"):
        process.at_exit()


def _serving_ours(original: Callable[..., Any], place: int, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of torch that knows backends by name. `place` is that of its `group` argument."""

    @functools.wraps(original)
    def dispatch(*args: Any, **named: Any) -> Any:
        group = args[place] if len(args) > place else named.get("group")
        if group is None:
            group = sys.modules["torch.distributed"].group.WORLD
        if type(group).__name__ == "ProcessGroupHangless":
            return ours(group, *args, **named)
        return original(*args, **named)

    return dispatch


def _monitored_barrier(
    ours: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> None:
    ours.monitored_barrier(
        timedelta(seconds=timeout) if isinstance(timeout, float) else timeout, wait_all_ranks
    )


def _set_timeout(ours: Any, timeout: timedelta, group: Any = None) -> None:
    ours.set_timeout(timeout)


def _open_to_other_backends(dist: Any) -> None:
    """Done now, before the program can import these functions by name."""
    c10d = dist.distributed_c10d
    if "GLOO" in c10d.monitored_barrier.__code__.co_names:
        dist.monitored_barrier = c10d.monitored_barrier = _serving_ours(
            c10d.monitored_barrier, 0, _monitored_barrier
        )
    if not hasattr(c10d, "set_timeout"):
        c10d._set_pg_timeout = _serving_ours(c10d._set_pg_timeout, 1, _set_timeout)


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME.upper() not in dist.Backend._plugins:
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
            dist.Backend._plugins = _UnlistedPlugins(dist.Backend._plugins)
            atexit.register(_at_exit)  # Early, so that it runs after the program's own handlers.
            _open_to_other_backends(dist)
    except Exception as error:
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # A filter that makes it an error would break the import.
            warnings.warn(f"hangless could not register its backend: {error!r}", stacklevel=1)
