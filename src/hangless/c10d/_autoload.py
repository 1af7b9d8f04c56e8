"""Registers the backend with torch, and wraps the functions of torch that would refuse its groups.

This runs inside every `import torch`, whether or not the program uses hangless. So it never raises, and it
imports the rest of the package only when a wrapper is called for a group of ours. `compat/_patches.py` gives
the reason for each patch.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import warnings
from collections.abc import KeysView
from types import FrameType
from typing import Any

from hangless import c10d
from hangless.c10d import NAME
from hangless.compat import _patches

# The `VARIABLE` of `record/_run_folder.py`, which is set under `hangless run`.
_RUN_VARIABLE = "_HANGLESS_RUN"
# The `SERVER_VARIABLE` of `recovery/warm/_torch_import.py`, which is set in the launcher's fork server.
_SERVER_VARIABLE = "_HANGLESS_PRELOADING"
# The launcher sets it for each restarted attempt.
_STORE_PREFIX_VARIABLE = "_HANGLESS_STORE_PREFIX"
_warned_of: set[str] = set()


class _UnlistedPlugins(dict[str, Any]):
    """Torch's table of third-party backends, answering `keys()` as if we were not in it.

    Up to 2.13, a "cpu:gloo" group gets no default backend when that answer is not empty.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != NAME.upper()}.keys()


def _create(backend_options: Any, pg_options: Any) -> Any:
    """What torch calls to make a group of this backend."""
    from hangless.c10d._create import create_process_group

    return create_process_group(backend_options, pg_options)


def _at_exit() -> None:
    """Ends what the program has left open. If it never made a group of ours, nothing is imported."""
    if hooks := sys.modules.get("hangless.rank.process._hooks"):
        hooks.at_exit()


def _report_to_launcher() -> None:
    """Lets `hangless run` see where this rank is stuck or has failed, even before it has a group."""
    from hangless.rank import _launcher
    from hangless.rank._errors import describe
    from hangless.record._frames import library_folders

    def at_exit() -> None:
        if error := getattr(sys, "last_value", None):
            _launcher.note_fatal_exception(describe(error, library_folders()))

    if _launcher.on_torch_import():
        atexit.register(at_exit)


def _redirect_for_our_groups(dist: Any, patch: _patches.Patch, position: int, keyword: str) -> None:
    """Wraps a function of torch, so that a call on our groups goes to its namesake in `_torch_functions`.

    The function takes the group as the argument at `position`, or by `keyword`.
    """
    original = patch.current()

    @functools.wraps(original)
    def dispatch(*args: Any, **named: Any) -> Any:
        group = args[position] if len(args) > position else named.get(keyword)
        if isinstance(group, list):  # A batch of sends and receives.
            group = getattr(group[0], "group", None) if group else None
        if group is None:
            group = dist.group.WORLD
        if not hasattr(type(group), "_is_hangless"):
            return original(*args, **named)
        from hangless.c10d import _torch_functions

        return getattr(_torch_functions, patch.target)(group, *args, **named)

    patch.install(dispatch)


def _wrap_group_creation(dist: Any) -> None:
    """Wraps the function through which torch makes every group, and counts the default groups there.

    `HANGLESS_TAKEOVER` and `HANGLESS_WATCH` are read anew for each group.
    """
    create = _patches.NEW_GROUP_HELPER.current()

    def create_stock_group(*args: Any, **named: Any) -> Any:
        is_default_on = _RUN_VARIABLE in os.environ
        if (os.environ.get("HANGLESS_WATCH") or ("1" if is_default_on else "0")) == "0":
            return create(*args, **named)
        try:
            from hangless.c10d._watching import new_group
        except Exception as error:
            _warn(f"hangless could not load watch mode, and the job goes on without: {error!r}")
            return create(*args, **named)
        return new_group(create, *args, **named)

    @functools.wraps(create)
    def create_or_take_over(*args: Any, **named: Any) -> Any:
        if dist.group.WORLD is None:
            c10d.default_groups_made += 1
        if not os.environ.get("HANGLESS_TAKEOVER"):
            return create_stock_group(*args, **named)
        from hangless.c10d._takeover import new_group

        return new_group(create, create_stock_group, *args, **named)

    _patches.NEW_GROUP_HELPER.install(create_or_take_over)


def _is_launchers_store(hostname: str, port: int, *_args: Any, **_named: Any) -> bool:
    """Whether these arguments of `_create_c10d_store` name the store that the launcher serves."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or str(port) != os.environ.get("MASTER_PORT"):
        return False
    launchers = os.environ.get("MASTER_ADDR", "")
    if hostname.lower() == launchers.lower():
        return True
    import socket

    try:  # A `tcp://` URL may have another name for the same host.
        return socket.gethostbyname(hostname) in ("127.0.0.1", socket.gethostbyname(launchers))
    except (OSError, UnicodeError):
        return False


def _wrap_store_connection(dist: Any) -> None:
    """Wraps the function with which `init_process_group` connects to the store, for `env://` and `tcp://`."""
    create = _patches.CREATE_STORE.current()

    def connect(caller: FrameType | None, /, *args: Any, **named: Any) -> Any:
        if caller is None or caller.f_code.co_name != "init_process_group":
            return create(*args, **named)
        backend = str(caller.f_locals.get("backend"))
        if NAME not in backend and not os.environ.get("HANGLESS_TAKEOVER"):
            return create(*args, **named)
        from hangless.c10d import _store_client

        return _store_client.create_store(create, backend, *args, **named)

    @functools.wraps(create)
    def create_store(*args: Any, **named: Any) -> Any:
        caller = sys._getframe(1).f_back  # Between the two is the handler of the URL's scheme.
        store = connect(caller, *args, **named)
        prefix = os.environ.get(_STORE_PREFIX_VARIABLE)
        if prefix and _is_launchers_store(*args, **named):
            return dist.PrefixStore(prefix, store)  # The store still holds the keys of earlier attempts.
        return store

    _patches.CREATE_STORE.install(create_store)


def _wrap_functions(dist: Any) -> None:
    """Wraps the functions that need it in this torch, before the program imports them by name."""
    _wrap_group_creation(dist)
    _wrap_store_connection(dist)
    barrier_needs_gloo = "GLOO" in dist.monitored_barrier.__code__.co_names
    if barrier_needs_gloo:
        _redirect_for_our_groups(dist, _patches.MONITORED_BARRIER, 0, "group")
    if not hasattr(dist.distributed_c10d, "set_timeout"):
        _redirect_for_our_groups(dist, _patches.SET_PG_TIMEOUT, 1, "group")
    batches_for_subclasses = "isinstance" in dist.batch_isend_irecv.__code__.co_names
    if not batches_for_subclasses:
        _redirect_for_our_groups(dist, _patches.BATCH_ISEND_IRECV, 0, "p2p_op_list")
    _redirect_for_our_groups(dist, _patches.SPLIT_GROUP, 0, "parent_pg")
    _redirect_for_our_groups(dist, _patches.SHRINK_GROUP, 1, "group")


def register() -> None:
    """The entry point that torch calls at the end of its import. A second call does nothing."""
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME.upper() not in dist.Backend._plugins:
            devices = ["cpu", "cuda"] if dist.is_nccl_available() else ["cpu"]
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
            _patches.BACKEND_PLUGINS.install(_UnlistedPlugins(dist.Backend._plugins))
            atexit.register(_at_exit)  # Early, so that it runs after the program's own handlers.
            _wrap_functions(dist)
            # In this order, since the fork server preloads no module that reads the second.
            if _SERVER_VARIABLE in os.environ or _RUN_VARIABLE in os.environ:
                from hangless.recovery.warm._torch_import import on_torch_import

                on_torch_import(_report_to_launcher)
    except Exception as error:
        _warn(f"hangless could not register its backend: {error!r}")


def _warn(text: str) -> None:
    if text not in _warned_of:
        _warned_of.add(text)
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # A filter that makes it an error would break the program.
            warnings.warn(text, stacklevel=1)
