"""Brings the launchers together before each attempt, and gives this one a keeper for that attempt.

A job that does not use `steps` goes through torch's rendezvous and nothing else. One that does must also get
over the loss of hosts, the store's among them. So it waits on threads that can be left behind, and tries
again until the missing hosts have been replaced.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from hangless._options import Options, resolve
from hangless.cli._terminal import print_notice
from hangless.cli.run._other_hosts import RECOVERING_KEY, OtherHosts
from hangless.cli.run._speaker import Speaker
from hangless.compat._rendezvous import CLOSED_ERRORS, Placement, Rendezvous, has_abandoned_any
from hangless.compat._world import Store
from hangless.diagnosis._text import seconds
from hangless.group.rendezvous._hosts import listen, network_id
from hangless.group.rendezvous._own_address import AddressHint, OwnAddress
from hangless.recovery._messages import UnusableSnapshotError
from hangless.recovery.keeper._disk import Share
from hangless.recovery.keeper._hosts import PREFIX, Hosts, Sleep
from hangless.recovery.keeper._keeper import Keeper, OutOfReachError, Storage
from hangless.recovery.keeper._meeting import Site
from hangless.system._background import BackgroundTask
from hangless.telemetry._origin import host_name

_T = TypeVar("_T")

_CHECK_INTERVAL = 0.02
_RETRY_DELAY = 0.5
# After this, the launcher says what it is waiting for.
_NOTICE_DELAY = 5.0
# A store or launcher that is silent for `unreachable_after` counts as lost, and after this in any case.
_MAX_STORE_SILENCE = 60.0


class JobStoppedError(Exception):
    """No further attempt can be started. The text says why."""


class _TryAgainError(Exception):
    """This try at bringing the hosts together has failed."""


class Joiner:
    """Owns the keeper of the current attempt, and the link to that attempt's other launchers."""

    def __init__(self, record_warning: Callable[[str], None]) -> None:
        self.storage = Storage(print_notice, record_warning)
        self.keeper: Keeper | None = None
        self._settings = resolve(Options(), warn=False)
        self._rendezvous: Rendezvous | None = None
        self._placement: Placement | None = None
        self._others: OtherHosts | None = None
        self._earlier: list[OtherHosts] = []
        """One of them may have heard that the job is over, just as it was closed."""
        self._out_of_reach: set[str] = set()
        self._attempts = 0
        self._has_restarted = False
        self._began_at = 0.0
        self._has_said_waiting = False
        self._has_said_out_of_reach = False

    @property
    def uses_steps(self) -> bool:
        return self._has_restarted or bool(self.keeper and self.keeper.hellos)

    @property
    def is_restart(self) -> bool:
        """Whether the current attempt follows one that used `steps`."""
        return self._has_restarted

    @property
    def unreachable_after(self) -> float:
        return self._settings.unreachable_after

    @property
    def others(self) -> OtherHosts | None:
        """None on one host, and for a job that does not use `steps`."""
        placement = self._placement
        if not self._others and self.uses_steps and self.keeper and placement and placement.host_count > 1:
            lost_after = min(self._settings.unreachable_after, _MAX_STORE_SILENCE)
            has_store = self._rendezvous is not None and self._rendezvous.has_store
            self._others = OtherHosts(placement.store, self.keeper, lost_after, has_store=has_store)
        return self._others

    def speaker(self) -> Speaker:
        """What decides, in the attempt that has just been joined, which launcher publishes an event."""
        assert self._placement and self._rendezvous and self.keeper
        # Only with `steps` may a launcher have replaced another, and so count its attempts differently.
        attempt = self.keeper.site.hosts.prefix if self.is_restart else self._attempts
        return Speaker(self._placement, str(attempt), self._rendezvous)

    def join(self, rendezvous: Rendezvous) -> None:
        """Returns when the ranks can be started. Raises JobStoppedError if they cannot."""
        self._rendezvous = rendezvous
        self._attempts += 1
        if self.keeper:
            self.keeper.close()
        last = self._placement
        placement = None
        if not self.uses_steps:
            rendezvous.before_ranks_are_assigned = lambda store: None
            # The ranks of another host may have reached `steps`, and its launcher then expects a new store.
            placement = rendezvous.run(anew=last is not None and last.host_count > 1)
            if placement.host_count == 1 or not self._do_others_recover(placement.store):
                self._begin(placement)
                rendezvous.adopt(placement)
                return
        elif last and last.host_count == 1:
            placement = last  # There is nobody to meet.
        self._has_restarted = True
        rendezvous.before_ranks_are_assigned = self._propose_recovery
        try:
            rendezvous.adopt(self._rejoin(rendezvous, placement))
        except BaseException as error:
            rendezvous.abandon()  # A thread may still be inside it.
            if isinstance(error, JobStoppedError) and self._others:
                self._others.stop_job(None, str(error))
            raise

    # If an attempt fails when only some hosts' ranks have reached `steps`, their launchers would restart in
    # different ways, and never meet. Torch's static rendezvous does not make them wait for each other either.
    # So the first to come back decides for all.

    def _chosen_kind(self, store: Store, proposed: str) -> str:
        key = f"{PREFIX}/kind of attempt {self._attempts}"
        if store.add(f"{key}/proposals", 1) == 1:  # Not `compare_set`, which etcd's store lacks.
            store.set(key, proposed)
        return store.get(key).decode()

    def _propose_recovery(self, store: Store) -> None:
        if self._chosen_kind(store, "steps") == "steps":
            store.set(RECOVERING_KEY, "")

    def _do_others_recover(self, store: Store) -> bool:
        if store.check([RECOVERING_KEY]):
            return True
        return self._attempts > 1 and self._chosen_kind(store, "plain") == "steps"

    def _begin(self, placement: Placement) -> Keeper:
        if self._others:
            self._others.close()
            self._earlier.append(self._others)
        self._others = None
        self._placement = placement
        site = Site(
            Hosts(placement.store, placement.host_index, placement.host_count),
            Share(placement.ranks, placement.world_size),
            host_name(self._settings),
            functools.partial(self._listen, placement.store),
            out_of_reach=self._out_of_reach,
        )
        self.keeper = Keeper(site, self.storage, print_notice)
        return self.keeper

    def _listen(self, store: Store, hosts: Hosts, sleep: Sleep) -> socket.socket | None:
        """Opens the mirror's port, on the address that the monitor of this host has too."""
        own = None
        with contextlib.suppress(ValueError):  # The ranks report a variable that names no interface.
            own = OwnAddress(store, network_id())
        hints = hosts.gather(own.hint if own else AddressHint("", None, ()), AddressHint, sleep)
        if own is None:
            return None
        ports = self._settings.ports  # Monitors take them from the low end, and need at least one.
        return listen(own.hint.address or own.given(hints[hosts.index - 1]), ports[:0:-1] if ports else None)

    def _rejoin(self, rendezvous: Rendezvous, placement: Placement | None) -> Placement:
        """`placement` is the outcome of a rendezvous that has been run already, if there is one."""
        self._began_at = time.monotonic()
        self._has_said_waiting = False
        self._has_said_out_of_reach = False
        while True:
            try:
                if placement is None:
                    placement, self._has_restarted = self._run_rendezvous(rendezvous)
                if self._has_restarted:
                    self._meet(placement)
                else:
                    self._begin(placement)
                return placement
            except _TryAgainError:
                placement = None
            self._check_deadline(rendezvous)
            time.sleep(_RETRY_DELAY)

    def _run_rendezvous(self, rendezvous: Rendezvous) -> tuple[Placement, bool]:
        """Returns its outcome, and whether the launchers restart as those of a job that uses `steps`."""
        others = self.others
        if others and others.is_store_lost:
            rendezvous.abandon()
        is_renewing = rendezvous.is_abandoned

        def run(sleep: Sleep) -> tuple[Placement, bool]:
            if is_renewing:
                rendezvous.renew(sleep)
            elif others:  # Or the next meeting could end the last attempt first, without its verdict.
                others.await_requests(sleep)
            rendezvous.hurry()
            placement = rendezvous.run(anew=True)
            return placement, placement.store.check([RECOVERING_KEY])

        def check() -> None:
            self._check_deadline(rendezvous)
            if others and others.is_store_lost and not is_renewing:
                raise _TryAgainError

        try:
            return self._await(run, check)
        except _TryAgainError:
            rendezvous.abandon()
            raise

    def _meet(self, placement: Placement) -> None:
        keeper = self._begin(placement)
        others = self.others

        def meet(sleep: Sleep) -> bool:
            keeper.meet_to_restart(sleep)
            return True

        def check() -> None:
            if others and (others.ending or others.loss):
                raise _TryAgainError
            if not keeper.members and self._rendezvous:  # Fetching snapshots may take longer.
                self._check_deadline(self._rendezvous)

        try:
            self._await(meet, check)
        except _TryAgainError:
            keeper.close()
            if others:
                others.end_attempt(others.loss)
            raise

    def _await(self, work: Callable[[Sleep], _T], check: Callable[[], None]) -> _T:
        """Runs `work` on a thread. It is given up if `check` raises, or if another launcher stops the job."""
        with contextlib.closing(BackgroundTask(work)) as task:
            while task.is_running:
                task.pause(_CHECK_INTERVAL)
                for others in filter(None, (*self._earlier, self._others)):
                    if others.stop_reason:
                        raise JobStoppedError(others.stop_reason)
                if task.is_running:
                    check()
        if isinstance(task.error, UnusableSnapshotError):
            raise JobStoppedError(str(task.error))
        if isinstance(task.error, CLOSED_ERRORS):
            raise JobStoppedError("another host has ended the job")
        if isinstance(task.error, OutOfReachError) and not self._has_said_out_of_reach:
            self._has_said_out_of_reach = True
            print_notice(f"{task.error}. Trying again.")
        if task.result is not None:
            return task.result
        if self._placement and self._placement.host_count == 1:
            raise JobStoppedError(f"the ranks cannot be started again: {task.error!r}")
        raise _TryAgainError from task.error

    def _check_deadline(self, rendezvous: Rendezvous) -> None:
        waited = time.monotonic() - self._began_at
        limit = rendezvous.join_timeout
        if waited > limit:
            raise JobStoppedError(f"the job's hosts have not all come back within {seconds(limit)}")
        if waited > _NOTICE_DELAY and not self._has_said_waiting:
            self._has_said_waiting = True
            print_notice(
                f"waiting up to {seconds(limit)} for the other hosts. To replace one that is lost, "
                "run its command on a new host."
            )

    def give_up_on_store(self) -> None:
        """Keeps torchrun from using the store when it ends."""
        if self._rendezvous:
            self._rendezvous.abandon()

    @property
    def has_left_threads(self) -> bool:
        """After `close`: whether a thread may still be inside a request to the store.

        With other hosts that cannot be ruled out. Torch's own heartbeat goes on after a signal, and a thread
        of ours may still be dropping its connection when Python no longer lists it.
        """
        has_other_hosts = self._placement is not None and self._placement.host_count > 1
        return has_abandoned_any() or (has_other_hosts and self.uses_steps)

    def close(self) -> None:
        if self.keeper:
            self.keeper.close()
        if self._others:
            self._others.close()
