"""Torchrun's rendezvous, in a form that can be repeated after hosts, or the store itself, have been lost."""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import WorkerGroup
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry
from torch.distributed.elastic.rendezvous.api import RendezvousClosedError, RendezvousGracefulExitError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _Action
from torch.distributed.elastic.rendezvous.utils import (
    _matches_machine_hostname,
    _parse_rendezvous_config,
    parse_rendezvous_endpoint,
)

from hangless.compat._world import Store

CLOSED_ERRORS = (RendezvousClosedError, RendezvousGracefulExitError)
"""What a rendezvous raises once another launcher has ended the job."""
_DEFAULT_JOIN_TIMEOUT = 600.0  # As in torch.
# The time for one try at reaching a store that is to replace a lost one, and the pause after it.
_CONNECT_TIMEOUT = 2.0
_CONNECT_DELAY = 0.2
# The pause between looks at a round that is not complete. It grows with the job, as does the load of a look.
_MIN_POLL_INTERVAL = 0.02
_POLL_INTERVAL_FOR_EACH_HOST = 0.005
_MAX_POLL_INTERVAL = 1.0  # As in torch.
_RESULTS = ("workers", "store", "group_rank", "group_world_size", "master_addr", "master_port")

# Handlers whose store is lost. They are kept, since dropping one waits for a thread that may be stuck there.
_abandoned: list[Any] = []


class Placement(NamedTuple):
    """The outcome of a rendezvous for this launcher."""

    store: Store
    host_index: int
    host_count: int
    ranks: tuple[int, ...]
    world_size: int
    group: Any


class Rendezvous:
    """One launcher's rendezvous. `run` and `renew` may be called on a thread that is later left behind."""

    def __init__(self, arguments: argparse.Namespace, group: Any, meet: Callable[[Any], None]) -> None:
        """`meet` is the agent's own rendezvous, which fills in a `WorkerGroup`."""
        self.before_ranks_are_assigned: Callable[[Store], None] = lambda store: None
        """Gets the new round's store. No launcher's `run` returns before all have made this call."""
        self.is_abandoned = False
        self._arguments = arguments
        self._group = group
        self._meet = meet
        self._handler = group.spec.rdzv_handler

    @property
    def join_timeout(self) -> float:
        """How long to wait for missing hosts."""
        config = _parse_rendezvous_config(self._arguments.rdzv_conf)
        return float(config.get("join_timeout") or config.get("timeout") or _DEFAULT_JOIN_TIMEOUT)

    @functools.cached_property
    def has_store(self) -> bool:
        """Whether the store may be in this process. It follows torch's own rule."""
        if self._arguments.rdzv_backend == "static":
            return bool(self._arguments.node_rank == 0)
        endpoint = self._store_endpoint()
        is_host = self._parameters().get_as_bool("is_host")
        return endpoint is not None and (
            _matches_machine_hostname(endpoint[0]) if is_host is None else is_host
        )

    def run(self, *, anew: bool = False) -> Placement:
        """Waits for the other launchers. It changes nothing that the agent uses until `adopt` is called.

        With `anew`, all launchers get a new store for their ranks. Torch would keep the old one's address,
        and never tell it to a launcher that has replaced another.
        """
        spec = copy.copy(self._group.spec)
        spec.rdzv_handler = self._handler
        if anew and hasattr(self._handler, "_bootstrap_store_info"):
            self._handler._bootstrap_store_info = None
        group: Any = WorkerGroup(spec)
        self._meet(group)
        ranks = tuple(worker.global_rank for worker in group.workers)
        world_size = group.workers[0].world_size
        return Placement(group.store, group.group_rank, group.group_world_size, ranks, world_size, group)

    def hurry(self) -> None:
        """Has the c10d rendezvous look for the other launchers more often than once a second."""
        executor = getattr(self._handler, "_op_executor", None)
        if executor is None or "run" in vars(executor):
            return
        run = executor.run
        executor._state_holder._cache_duration = 0
        executor.run = lambda decide, *rest: run(functools.partial(_await_action, executor, decide), *rest)

    def adopt(self, placement: Placement) -> None:
        """Has the agent start its ranks with this outcome."""
        for name in _RESULTS:
            setattr(self._group, name, getattr(placement.group, name))
        self._group.spec.rdzv_handler = placement.group.spec.rdzv_handler

    def abandon(self) -> None:
        """Gives up a store that is lost, so that the launcher does not wait for it when it ends."""
        self.is_abandoned = True
        self._handler.shutdown = lambda: False
        if timer := getattr(self._handler, "_keep_alive_timer", None):
            timer._ctx.stop_event.set()  # Its `cancel` would wait for the thread.
        # Should the store come back, a thread that was left behind must not take a place in the next round.
        if holder := getattr(self._handler, "_state_holder", None):
            holder.sync = _refuse
        _abandoned.append(self._handler)

    def renew(self, sleep: Callable[[float], None]) -> None:
        """Connects to whichever store has the job's endpoint now. It waits for one, until `sleep` raises."""
        endpoint = self._store_endpoint()
        # Torch would wait too, but with pauses that grow to a minute, and with a stack printed now and then.
        while endpoint and not _is_listening(endpoint):
            sleep(_CONNECT_DELAY)
        handler = registry.get_rendezvous_handler(self._parameters())
        sleep(0)
        self._handler = handler
        self.is_abandoned = False

    def probe_store(self) -> None:
        """Raises OSError if the store is a TCPStore that takes no connection."""
        if endpoint := self._store_endpoint():
            _probe(endpoint)

    def _store_endpoint(self) -> tuple[str, int] | None:
        """None unless the store is a TCPStore."""
        parameters = self._parameters()
        if parameters.backend not in ("static", "c10d") or parameters.get("store_type", "tcp") != "tcp":
            return None
        return parse_rendezvous_endpoint(parameters.endpoint, DEFAULT_PORT)

    def _parameters(self) -> RendezvousParameters:
        arguments = self._arguments
        config: dict[str, Any] = _parse_rendezvous_config(arguments.rdzv_conf)
        if arguments.rdzv_backend == "static":
            config["rank"] = arguments.node_rank
        min_hosts, max_hosts = torchrun.parse_min_max_nnodes(arguments.nnodes)
        return RendezvousParameters(
            arguments.rdzv_backend,
            torchrun.get_rdzv_endpoint(arguments),
            self._handler.get_run_id(),
            min_hosts,
            max_hosts,
            local_addr=arguments.local_addr,
            **config,
        )


def abandon_connection() -> None:
    """Gives up a first connection to the store, for which there is no handler yet."""
    _abandoned.append(None)


def has_abandoned_any() -> bool:
    """Whether a rendezvous has been given up. Torch's threads may then still be waiting for its store."""
    return bool(_abandoned)


def _await_action(executor: Any, decide: Any, context: Any, deadline: float) -> Any:
    """The next step of a c10d rendezvous. It is never the one for which torch would sleep for a second."""
    pause = max(_MIN_POLL_INTERVAL, context.settings.max_nodes * _POLL_INTERVAL_FOR_EACH_HOST)
    while (action := decide(context, deadline)) is _Action.SYNC:
        time.sleep(min(pause, _MAX_POLL_INTERVAL))
        executor._state_holder.sync()
        executor._state = context.state = executor._state_holder.state
    return action


def _refuse() -> None:
    raise RendezvousClosedError


def _probe(endpoint: tuple[str, int]) -> None:
    socket.create_connection(endpoint, _CONNECT_TIMEOUT).close()


def _is_listening(endpoint: tuple[str, int]) -> bool:
    with contextlib.suppress(OSError):
        _probe(endpoint)
        return True
    return False
