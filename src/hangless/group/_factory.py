"""Makes a job's groups, and holds what they share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from hangless._options import Settings
from hangless.engines.multihost._comm import is_engine_thread
from hangless.group._config import GroupConfig
from hangless.group._cpu import CpuGroup
from hangless.group._draining import Drainer
from hangless.group._futures import Completer
from hangless.group._group import Group
from hangless.group.cuda._ctrl_c import release_main_thread
from hangless.group.cuda._group import CudaGroup
from hangless.group.cuda._state import CudaState
from hangless.group.rendezvous._formation import Formation, Rendezvous
from hangless.group.rendezvous._hosts import HostDirectory
from hangless.group.rendezvous._store import RendezvousStore
from hangless.rank._job import Job, JobMember
from hangless.rank._supervised import SupervisedGroup
from hangless.record._frames import sanitize
from hangless.record._snapshot import CUDA_PART, Membership


class GroupFactory:
    """The backend's part in one job. Making one starts the job on this rank."""

    def __init__(self, member: JobMember, settings: Settings, store: RendezvousStore) -> None:
        job = self.job = Job(member, settings)
        self.rendezvous = Rendezvous(store, HostDirectory(job.context, job.watchdog.tell_network))
        self.cuda = CudaState()
        self.is_only_watching = False
        """Set if watch mode has started the job, and no group has been made here yet."""
        self._completer = Completer()
        self._drainer = Drainer()
        # NCCL is awaited only once every group has begun to end: one abort may wait for another.
        job.closers += [self.cuda.await_shutdowns, self._completer.close]
        job.fork_closers.append(self._completer.close_descriptor)
        job.interrupt_handlers += [partial(release_main_thread, self.cuda), self._completer.interrupt]
        job.idle_tests.append(self._completer.is_idle)
        job.start()

    def add_group(
        self,
        name: str,
        members: Sequence[int],
        description: str,
        config: GroupConfig,
        store: RendezvousStore | None = None,
    ) -> Group:
        """A new group of these global ranks, yet to be formed. By default they meet in the job's store."""
        self.is_only_watching = False
        registry = self.job.registry
        settings = config.settings
        store = store or self.rendezvous.store
        membership = described(registry.new_membership(name, members), description, settings)
        supervised = self._supervise(replace(membership, by_split=config.by_split))
        formation = Formation(supervised, self.rendezvous, store, config.takeover)
        cpu = CpuGroup(supervised, formation, self._drainer, settings.abort_timeout)
        group = Group(cpu, config, store, registry, self._completer, self._new_cuda_half)
        registry.add(supervised)
        registry.note_joined(supervised)
        return group

    def _new_cuda_half(self, group: Group) -> CudaGroup | None:
        """None without GPUs, and for a takeover of Gloo, which gives CUDA tensors to a real Gloo."""
        if not self.cuda.has_gpus or (group.takeover and group.takeover.name != "nccl"):
            return None
        whole = group.membership
        membership = replace(
            whole, key=whole.key + CUDA_PART, name=whole.name + CUDA_PART, description=whole.title
        )
        supervised = self._supervise(membership)
        self.job.registry.note_joined(supervised)
        return CudaGroup(
            supervised, whole.name, group.settings, group.store, self.cuda, self._drainer, group.apply_verdict
        )

    def _supervise(self, membership: Membership) -> SupervisedGroup:
        return SupervisedGroup(
            self.job.context,
            self.job.registry.next_index(),
            membership,
            listener=self.cuda.async_errors,
            must_defer=is_engine_thread,
            on_closed=self.job.on_group_closed,
        )


def described(membership: Membership, description: str, settings: Settings) -> Membership:
    """The membership, with the group's description and the settings that the diagnosis needs."""
    return replace(
        membership,
        description=sanitize(description, 200),
        warn_after=_finite(settings.warn_after),
        deadlock_grace=_finite(settings.deadlock_grace),
    )


def _finite(seconds: float | None) -> float | None:
    """The ledger has None for a duration that never runs out."""
    return None if seconds is None or math.isinf(seconds) else seconds
