"""The keepers' protocol, with real keepers and sockets, and ranks that only write their step's number."""

import contextlib
import os
import random
import socket
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from waiting import until

from hangless.cli.run._joining import Joiner
from hangless.recovery._messages import Hello, Taken
from hangless.recovery.keeper._disk import Share
from hangless.recovery.keeper._hosts import Hosts
from hangless.recovery.keeper._keeper import Keeper, Storage
from hangless.recovery.keeper._meeting import Site
from hangless.recovery.keeper._schedule import BUDGET, RoundReport, Schedule
from hangless.recovery.loop._connection import KeeperConnection
from hangless.system import _memory

RANKS_ON_A_HOST = 2


class Job:
    """Keepers in this process, each with two connected ranks."""

    def __init__(self, host_count, cleanup):
        self.warnings = []
        self.storages = [Storage(self.warnings.append) for _ in range(host_count)]
        self.store = dist.HashStore()
        self.ranks = []
        world_size = host_count * RANKS_ON_A_HOST
        for index, storage in enumerate(self.storages):
            ranks = range(index * RANKS_ON_A_HOST, (index + 1) * RANKS_ON_A_HOST)
            site = Site(Hosts(self.store, index, host_count), Share(ranks, world_size), "", on_loopback)
            cleanup.callback(storage.slots.drop_all_but, ())
            keeper = cleanup.enter_context(contextlib.closing(Keeper(site, storage, self.warnings.append)))
            for rank in ranks:
                self.ranks.append(cleanup.enter_context(contextlib.closing(KeeperConnection(keeper.secret))))
                self.ranks[-1].greet(Hello(rank, None, 1))

    def take(self, rank, step, *, is_valid=True):
        connection = self.ranks[rank]
        os.pwrite(connection.slots[connection.plan().slot], b"%8d" % step, 0)
        connection.answer(Taken(step, 8 if is_valid else 0, 0.0, 1.0))

    def whole_steps(self, without=None):
        """The steps from which the job could go on if that host were lost now."""
        parts = {}
        with contextlib.ExitStack() as frozen:
            for storage in self.storages:
                frozen.enter_context(storage.slots._lock)
            for index, storage in enumerate(self.storages):
                for rank, pair in storage.slots._pairs.items():
                    for slot in pair:
                        if slot.snapshot and index != without:
                            assert int(os.pread(slot.fd, 8, 0)) == slot.snapshot.step
                            parts.setdefault(slot.snapshot.step, set()).add(rank)
        return {step for step, ranks in parts.items() if len(ranks) == len(self.ranks)}


def on_loopback(hosts, sleep):
    return socket.create_server(("127.0.0.1", 0))


@pytest.mark.parametrize("host_count", [1, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_committed_snapshot_survives_late_ranks_spoiled_copies_and_the_loss_of_any_host(seed, host_count):
    chosen = random.Random(seed)
    losses = [None, *range(host_count)] if host_count > 1 else [None]
    with contextlib.ExitStack() as cleanup:
        job = Job(host_count, cleanup)
        committed = None
        for _ in range(25):
            due = until(lambda: all(each.plan() for each in job.ranks) and job.ranks[0].plan()).step
            assert {each.plan().step for each in job.ranks} == {due}
            is_whole = True
            for rank in chosen.sample(range(len(job.ranks)), len(job.ranks)):
                mishap = chosen.choices([None, "late", "spoiled"], [20, 1, 1])[0]
                is_whole = is_whole and not mishap
                job.take(rank, due + (rank + 1) * (mishap == "late"), is_valid=mishap != "spoiled")
                time.sleep(chosen.choice([0, 0, 0.002]))  # The keepers' threads get to various points.
                for lost in losses if committed else ():
                    assert max(job.whole_steps(lost)) >= committed
            committed = due if is_whole else committed
        assert committed
        assert job.warnings == []
        assert job.store.num_keys() < 20  # Old rounds leave none.


def report(cost, step_time, *, step=100, current=100, is_whole=True):
    return RoundReport(step, False, is_whole, False, cost, step_time, current)


@pytest.mark.parametrize(
    ("cost", "step_time", "interval"), [(0.001, 0.1, 1), (0.002, 0.1, 2), (0.2, 1.0, 14)]
)
def test_the_automatic_interval_is_the_shortest_within_the_budget(cost, step_time, interval):
    assert Schedule(0.002).next_step(report(cost, step_time), None) == 100 + interval
    assert cost / (interval * step_time) <= BUDGET


def test_after_lost_rounds_the_plan_lies_further_ahead_of_the_ranks():
    schedule = Schedule(0.002)
    steps = [schedule.next_step(report(0.0, 0.01, current=120, is_whole=False), None) for _ in range(4)]
    assert steps == [122, 123, 125, 129]


def test_the_tightest_cgroup_limits_the_memory_and_cached_files_do_not(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step\n")
    for group, limit in (("job", 1000), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.current").write_text("700\n")
        (tmp_path / group / "memory.stat").write_text("anon 500\nactive_file 50\ninactive_file 150\n")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_memory, "_OWN_CGROUPS", tmp_path / "own")
    assert _memory.available_memory() == 500


def test_launchers_choose_the_kind_of_a_restart_with_what_every_store_has():
    """The store of the etcd rendezvous has only these methods, and jobs without `steps` get here too."""
    whole = dist.HashStore()
    store = SimpleNamespace(set=whole.set, get=whole.get, add=whole.add, check=whole.check)
    joiners = [Joiner(print), Joiner(print)]
    for joiner in joiners:
        joiner._attempts = 2
    assert not joiners[0]._do_others_recover(store)
    assert joiners[1]._chosen_kind(store, "steps") == "plain"
