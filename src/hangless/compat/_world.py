"""Torch's registry of process groups, and the private types and tables of torch.distributed around it."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from hangless.compat import _patches
from hangless.system._threads import start_thread

_internals: Any = torch._C._distributed_c10d
Store: TypeAlias = torch._C._distributed_c10d.Store
FileStore = _internals.FileStore
HashStore = _internals.HashStore
PrefixStore = _internals.PrefixStore
TCPStore = _internals.TCPStore

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"
"""Whether torch lets a `Backend` be written in Python."""
BackendBase: Any = _internals.Backend if HAS_PYTHON_BACKENDS else object
NOT_IN_SPLIT = dist.GroupMember.NON_GROUP_MEMBER if HAS_PYTHON_BACKENDS else None
"""What torch's `split_group` returns to a rank that is in none of the lists."""
UNSET_TIMEOUT = timedelta(milliseconds=-1)
"""The timeout in the options of a call that has none of its own."""
_CALLS = ("Allreduce", "AllreduceCoalesced", "Allgather", "AllToAll", "Barrier", "Broadcast", "Gather")
OPTIONS: dict[str, type] = {
    call: getattr(_internals, f"{call}Options") for call in (*_CALLS, "Reduce", "ReduceScatter", "Scatter")
}
"""The classes of the options that torch passes to collectives, by the first part of their names."""
OPTION_TYPES = frozenset(OPTIONS.values())


def callers_in_blocking(name: str) -> tuple[CodeType, CodeType] | None:
    """The code of `isend` and of `send`, or likewise for "recv". None if the program has replaced either.

    When the second calls the first, it waits for the handle at once, and does nothing else with it.
    """
    inner, outer = (
        getattr(inspect.unwrap(getattr(c10d, each)), "__code__", None) for each in (f"i{name}", name)
    )
    if inner and outer and inner.co_filename == outer.co_filename == c10d.__file__:
        return inner, outer
    return None


def default_store() -> Store:
    return c10d._get_default_store()


def innermost_store(store: Store) -> Any:
    """The store that holds the keys, beneath any prefixes."""
    inner: Any = store
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    return inner


def address_of(store: Store) -> str:
    """Where this process finds the store: its host and port, or its file's name. Empty if neither."""
    inner = innermost_store(store)
    if isinstance(inner, TCPStore):
        return f"{inner.host}:{inner.port}"
    return os.path.basename(inner.path) if isinstance(inner, FileStore) else ""


def description_of(request: Any) -> str:
    """The description of the group that torch is creating. Not every version puts it in the request."""
    if hasattr(request, "group_desc"):
        return str(request.group_desc)
    return str(_argument_of_caller("group_desc") or "")


def device_of_new_group() -> torch.device | None:
    """The `device_id` that the program gave for the group that torch is creating."""
    return _argument_of_caller("device_id")  # type: ignore[no-any-return]


def is_destroying_all() -> bool:
    """False only inside a `destroy_process_group` that leaves the default group standing."""
    return _argument_of_caller("group", "destroy_process_group") in (None, dist.group.WORLD)


def is_aborting_group() -> bool:
    """Whether this runs inside `_abort_process_group`, after which torch forgets the group."""
    return _frame_of("_abort_process_group") is not None


def is_making_a_mesh() -> bool:
    """Whether this runs while a `DeviceMesh` makes the group of one of its dimensions."""
    return _frame_of("_init_one_process_group") is not None


def default_timeout(backend: str) -> timedelta:
    """The timeout that torch gives a new group of this backend."""
    return c10d._get_default_timeout(backend)  # type: ignore[arg-type]


def members_of_split() -> list[int] | None:
    """The global ranks, in its own order, of the group that torch is registering after a split or shrink."""
    ranks = _argument_of_caller("rank_mapping", "_register_pg_in_world")
    if ranks and _argument_of_caller("group_name") is None:
        return sorted(ranks, key=ranks.__getitem__)
    return _argument_of_caller("global_ranks_in_my_group", "split_group")  # type: ignore[no-any-return]


def is_from_backend(error: BaseException) -> bool:
    """Whether a backend's method has raised this, when a function of torch.distributed called it."""
    if not isinstance(error, RuntimeError | ValueError):
        return False
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or trace.tb_frame.f_globals is not vars(c10d):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] != "RAISE_VARARGS"


def own_connection(store: Store) -> Store:
    """The same store, for a thread whose requests must not queue behind the program's waits."""
    return store.clone() if isinstance(innermost_store(store), TCPStore) else store  # type: ignore[attr-defined]


def is_checkpoint_helper() -> bool:
    """Whether this is the thread of a process that `async_save` has started to write its checkpoints."""
    return _argument_of_caller("pg_init_info", "_checkpointing_subprocess") is not None


def _argument_of_caller(argument: str, function: str = "_new_process_group_helper") -> Any:
    """An argument of a torch function further up this stack, or None if that is not there.

    This is how a backend learns what torch does not pass on to it.
    """
    frame = _frame_of(function)
    return frame.f_locals.get(argument) if frame else None


def _frame_of(function: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame


def refusing_backend(rank: int, size: int) -> Any:
    """A backend on which every collective raises.

    Before 2.14, torch wants a C++ backend inside every group. A call that bypasses ours reaches this one.
    """
    options = _internals.FakeProcessGroup.Options()
    options.error_on_collective = True
    return _internals.FakeProcessGroup._create_internal(rank, size, options)


def install_backend(group: dist.ProcessGroup, backend: Any, devices: Sequence[str]) -> None:
    """Makes `backend` the group's default, and its backend for these device types."""
    for device in devices:
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)


def register(group: dist.ProcessGroup, name: str, description: str, members: Sequence[int]) -> None:
    """Enters a group in torch's tables, as `new_group` would."""
    world: Any = c10d._world
    backend = group.name()
    tag = f"ptd:{name}"
    group._set_group_name(name)  # type: ignore[arg-type]
    group._set_group_desc(description)
    world.pg_map[group] = backend, group.get_group_store()
    world.pg_names[group] = name
    world.pg_backend_config[group] = ",".join(f"{device.type}:{backend}" for device in group._device_types)
    world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(members)}
    world.pg_to_tag[group] = tag
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    _internals._register_process_group(name, group)


def backends_by_device(backend: str) -> dict[str, str]:
    """The backend that torch would use on each device type for this name. Empty if it is refused."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch warns again when it makes the group.
            config = c10d.BackendConfig(backend)  # type: ignore[arg-type]
    except (ValueError, KeyError):
        return {}
    return {device: str(name) for device, name in config.get_device_backend_map().items()}


def name_backends(group: dist.ProcessGroup, backend: str, by_device: Mapping[str, str]) -> None:
    """Sets what `get_backend` and `get_backend_config` answer."""
    world: Any = c10d._world
    world.pg_map[group] = backend, world.pg_map[group][1]
    world.pg_backend_config[group] = ",".join(f"{device}:{name}" for device, name in by_device.items())


def forget_all_groups() -> str:
    """Empties torch's tables. Returns the name that the next default group must have."""
    others = list(c10d._world.pg_map)
    if dist.is_initialized():
        dist.destroy_process_group()
    # A stock group's destructor waits for its pending calls, which may need a rank that is lost.
    # So the last references are dropped on another thread.
    start_thread("discard", others.clear)
    return c10d._process_group_name([], use_hashed_name=False)


def make_default(group: dist.ProcessGroup) -> None:
    c10d._update_default_pg(group)


def watch_group_names(listener: Callable[[str, Sequence[int]], None]) -> None:
    """Calls `listener` with the name and ranks of each new group that torch names by its counter.

    That includes the groups that this rank is not in, of which no backend hears.
    """
    name_group = _patches.PROCESS_GROUP_NAME.current()

    @functools.wraps(name_group)
    def name_and_report(ranks: Any, use_hashed_name: bool) -> Any:
        name = name_group(ranks, use_hashed_name)
        if not use_hashed_name:
            listener(name, ranks)
        return name

    _patches.PROCESS_GROUP_NAME.install(name_and_report)


def keep_new_groups_from_splitting(is_ours: Callable[[object], bool]) -> None:
    """Makes `new_group` create a group from nothing where it would split it from one of ours."""
    find_source = _patches.SPLIT_SOURCE.current()

    @functools.wraps(find_source)
    def find_stock_source(pg: Any, *args: Any, **named: Any) -> Any:
        return None if is_ours(pg) else find_source(pg, *args, **named)

    _patches.SPLIT_SOURCE.install(find_stock_source)


def does_split_sort_ranks() -> bool:
    """Whether torch's `split_group` numbers a child's ranks in rising order, whatever order it is given."""
    return "sorted" in inspect.unwrap(c10d.split_group).__code__.co_names


def route_all_gather_out(is_ours: Callable[[object], bool]) -> object:
    """Makes the functional `all_gather_into_tensor_out` call our groups, which up to 2.13 it would skip.

    The caller must keep the result, because torch undoes the registration when that is freed.
    """
    operator = _patches.ALL_GATHER_OUT.target
    namespace, _, operator_name = operator.partition("::")

    def all_gather_out(
        original: Any, keys: Any, input: torch.Tensor, size: int, name: Any, *, out: torch.Tensor
    ) -> Any:
        group = _internals._resolve_process_group(name) if isinstance(name, str) else name
        if not is_ours(group):
            return original.call_boxed(keys, input, size, name, out=out)
        _internals._register_work(out, group._allgather_base(out, input))
        return out

    library = torch.library.Library(namespace, "IMPL")
    for key in ("CPU", "CUDA"):
        route = functools.partial(all_gather_out, torch.library.get_kernel(operator, key))
        library.impl(operator_name, route, key, with_keyset=True)
    return library
