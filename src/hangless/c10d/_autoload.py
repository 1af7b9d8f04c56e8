"""Runs inside every `import torch`, so it imports nothing heavy and never raises."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import warnings
from collections.abc import KeysView
from typing import Any

from hangless.c10d import NAME
from hangless.compat import _patches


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
    if process := sys.modules.get("hangless.rank.process._hooks"):
        process.at_exit()


def _serve_our_groups(dist: Any, patch: _patches.Patch, place: int, keyword: str) -> None:
    """Wraps a function of torch, for hangless groups only. The group is at `place`, or under `keyword`."""
    original = patch.current()

    @functools.wraps(original)
    def dispatch(*args: Any, **named: Any) -> Any:
        group = args[place] if len(args) > place else named.get(keyword)
        if isinstance(group, list):  # A batch of sends and receives.
            group = getattr(group[0], "group", None) if group else None
        if group is None:
            group = dist.group.WORLD
        if not hasattr(type(group), "_is_hangless"):
            return original(*args, **named)
        from hangless.c10d import _torch_functions

        return getattr(_torch_functions, patch.target)(group, *args, **named)

    patch.install(dispatch)


def _allow_takeover() -> None:
    create = _patches.NEW_GROUP_HELPER.current()

    @functools.wraps(create)
    def create_or_take_over(*args: Any, **named: Any) -> Any:
        if not os.environ.get("HANGLESS_TAKEOVER"):
            return create(*args, **named)
        from hangless.c10d._takeover import new_group

        return new_group(create, *args, **named)

    _patches.NEW_GROUP_HELPER.install(create_or_take_over)


def _adapt_functions(dist: Any) -> None:
    """Done now, before the program can import these by name."""
    _allow_takeover()
    if "GLOO" in dist.monitored_barrier.__code__.co_names:
        _serve_our_groups(dist, _patches.MONITORED_BARRIER, 0, "group")
    if not hasattr(dist.distributed_c10d, "set_timeout"):
        _serve_our_groups(dist, _patches.SET_PG_TIMEOUT, 1, "group")
    if "isinstance" not in dist.batch_isend_irecv.__code__.co_names:
        _serve_our_groups(dist, _patches.BATCH_ISEND_IRECV, 0, "p2p_op_list")
    _serve_our_groups(dist, _patches.SPLIT_GROUP, 0, "parent_pg")
    _serve_our_groups(dist, _patches.SHRINK_GROUP, 1, "group")


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME.upper() not in dist.Backend._plugins:
            devices = ["cpu", "cuda"] if dist.is_nccl_available() else ["cpu"]
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
            _patches.BACKEND_PLUGINS.install(_UnlistedPlugins(dist.Backend._plugins))
            atexit.register(_at_exit)  # Early, so that it runs after the program's own handlers.
            _adapt_functions(dist)
    except Exception as error:
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # A filter that makes it an error would break the import.
            warnings.warn(f"hangless could not register its backend: {error!r}", stacklevel=1)
