"""How ranks on several hosts find each other."""

import os
import socket
from collections import Counter
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import all_reduce, caught, die, own_monitor, store_on_rank_0, until

from hangless.c10d import _takeover
from hangless.group._takeover import Takeover
from hangless.group.rendezvous import _own_address
from hangless.group.rendezvous._formation import Formation
from hangless.group.rendezvous._own_address import AddressHint, OwnAddress


class CountingStore(dist.Store):
    def __init__(self, store):
        super().__init__()
        self.requests = Counter()
        for name in ("set", "get", "add", "append", "compare_set", "check"):
            setattr(self, name, self._counted(name, getattr(store, name)))

    def _counted(self, name, request):
        def count(*args):
            self.requests[name] += not (name == "get" and args[0].endswith("entries"))
            return request(*args)

        return count


def counts_its_requests(rank, world_size, init_method):
    store = CountingStore(dist.FileStore(init_method.removeprefix("file://")))
    dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
    all_reduce()
    dist.destroy_process_group()
    del store.requests["check"]  # Like the look at who has come, it is repeated for as long as a rank waits.
    return store.requests.total()


def test_a_ranks_requests_to_the_store_do_not_grow_with_the_job(jobs):
    few = jobs.succeed(counts_its_requests, 2, timeout=None, hosts="ab")
    many = jobs.succeed(counts_its_requests, 8, timeout=None, hosts="abcdefgh")
    assert max(many) <= min(few) + 3 <= 25, (few, many)


def listens(rank, expected):
    def addresses():
        return [c.laddr for c in own_monitor().net_connections() if c.status == psutil.CONN_LISTEN]

    found = until(addresses) if expected else addresses()
    dist.barrier()
    return [tuple(address) for address in found]


def test_monitors_listen_on_the_jobs_interface_and_in_the_range(jobs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        found = jobs.succeed(listens, 2, True, hosts="ab", ports=f"{first}-{first + 50}")
    for [(address, port)] in found:
        assert address == "127.0.0.1"
        assert first < port <= first + 50


def test_on_one_host_they_do_not_listen(jobs):
    assert jobs.succeed(listens, 2, False) == [[], []]


def test_an_unknown_interface_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0,lo")
    with pytest.raises(ValueError, match=r"GLOO_SOCKET_IFNAME is 'nowhere0'.* this host has .*lo"):
        OwnAddress(dist.HashStore(), "")


@pytest.mark.parametrize(
    ("value", "selected"),
    [
        ("eth", ["eth1", "eth10"]),
        ("=eth1", ["eth1"]),
        ("=eth", []),
        ("bond,ib,eth", ["ib0"]),
        ("ib0:2000", ["ib0"]),
        ("^lo,eth", ["ib0"]),
        ("^=eth1,lo", ["eth10", "ib0"]),
        ("^", []),
        ("", []),
    ],
)
def test_the_syntax_of_nccls_variable(monkeypatch, value, selected):
    interfaces = {name: [name] for name in ("lo", "eth1", "eth10", "ib0")}
    monkeypatch.setattr(_own_address, "_running_interfaces", lambda: interfaces)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", value)
    assert _own_address._named_by_nccl() == selected


def test_hosts_on_one_machine_stay_on_loopback(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "nowhere")
    own = OwnAddress(dist.HashStore(), "here")
    assert own.hint.address is None
    assert own.given(AddressHint("here", None, ())) == "127.0.0.1"


def loses_the_store(rank, world_size, init_method):
    store = store_on_rank_0(rank, world_size, init_method)
    dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
    survivors = dist.new_group([1, 2])
    dist.barrier()
    if rank == 0:
        die()
    caught(all_reduce)
    all_reduce(survivors)
    return str(caught(dist.new_group, [1, 2]))


def test_without_the_store_groups_work_on_and_a_new_one_says_what_it_lacks(jobs):
    for outcome in jobs.run(loses_the_store, 3, timeout=None, hosts="aab", ranks=[1, 2]):
        assert "need the store" in outcome.value, outcome.traceback


def in_a_gloo_world(rank, world_size, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size)
    for members in ([1, 2], [0, 1], [0, 1, 2]):
        group = dist.new_group(members, backend="hangless")
        if rank in members:
            all_reduce(group)
    if rank == 2:
        die()
    return caught(all_reduce, group).verdict.culprits


def test_subgroups_of_another_backends_world(jobs):
    outcomes = jobs.run(in_a_gloo_world, 3, timeout=None, hosts="aab", ranks=[0, 1])
    assert [outcome.value or outcome.traceback for outcome in outcomes] == [(2,), (2,)]


def knows_more_than_its_peers(rank, world_size, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size)
    for members in ([0, 1], [0, 2], [0, 1, 2]):
        group = dist.new_group(members, backend="hangless")
        if rank in members:
            all_reduce(group)
    dist.destroy_process_group()


def test_a_rank_that_knows_all_hosts_still_joins_the_census(jobs):
    jobs.succeed(knows_more_than_its_peers, 3, timeout=None, hosts="abc")


def restarts(rank, world_size, init_method):
    """Rank 1 misses the first attempt, and is the first to come to the second."""
    store = dist.FileStore(init_method.removeprefix("file://"))
    arguments = {"backend": "hangless", "store": store, "rank": rank, "world_size": world_size}
    if rank == 1:
        store.wait(["failed 0", "failed 2"])
        run, Formation.run = Formation.run, lambda *args: (store.set("is back", ""), run(*args))
    else:
        caught(dist.init_process_group, **arguments, timeout=timedelta(seconds=1))
        dist.distributed_c10d._world.group_count = 0  # As in a new process.
        store.set(f"failed {rank}", "")
        store.wait(["is back"])
    # Only the launcher whose own rank had failed counts a restart.
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(int(os.environ["HANGLESS_HOST_ID"] != "host-c"))
    dist.init_process_group(**arguments)
    all_reduce()
    dist.destroy_process_group()


@pytest.mark.parametrize("hosts", ["aaa", "cbc"])
def test_ranks_meet_after_a_restart_that_they_count_differently(jobs, hosts):
    assert [outcome.traceback for outcome in jobs.run(restarts, 3, timeout=None, hosts=hosts)] == [""] * 3


def stands_in_for_nccl(rank, world_size, init_method):
    def count():
        return len([each for each in psutil.Process().net_connections("tcp") if each.raddr])

    _takeover._takeover_of = lambda backend: Takeover(backend, {"cuda": "nccl"})
    dist.init_process_group("nccl", init_method, timedelta(minutes=10), world_size, rank)
    store = dist.group.WORLD.get_group_store()
    connections = [count()]
    store.set(str(rank), "")
    store.wait(["0", "1"])
    all_reduce()
    with pytest.raises(RuntimeError, match="cannot send or receive CPU tensors"):
        dist.group.WORLD.send([torch.ones(1)], 1 - rank, 0)
    connections.append(count())
    all_reduce()
    return connections


def test_a_stand_in_for_nccl_connects_gloo_only_when_it_must(jobs):
    assert jobs.succeed(stands_in_for_nccl, 2, timeout=None, hosts="ab", takeover="nccl") == [[0, 1]] * 2
