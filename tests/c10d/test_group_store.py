"""The store that torch's C++ finds in a group. Symmetric memory meets its peers there."""

import gc
import socket

import pytest
import torch
import torch.distributed as dist

import hangless

pytestmark = pytest.mark.integration


def check_store_in_cpp(group):
    store = dist.ProcessGroup.get_group_store(group)  # Torch's own method, which reads the C++ field.
    store.set(f"from {group.rank()}", group.group_name)
    assert group.get_group_store().get(f"from {1 - group.rank()}").decode() == group.group_name


def makes_groups_in_every_way(rank):
    for group in (dist.group.WORLD, dist.new_group(), hangless.split_group([[1, 0]])):
        check_store_in_cpp(group)
    check_store_in_cpp(hangless.shrink(dist.new_group()))
    dist.barrier()
    check_store_in_cpp(hangless.shrink())
    dist.barrier()


def test_every_kind_of_group_has_its_store(jobs):
    outcomes = jobs.run(makes_groups_in_every_way, 2)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], jobs.output_so_far()


def drops_its_store(rank):
    dist.destroy_process_group()
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = dist.TCPStore(*address, 1, True, master_listen_fd=listener.detach())
    dist.init_process_group("hangless", store=store, rank=0, world_size=1)
    del store
    gc.collect()
    dist.ProcessGroup.get_group_store(dist.group.WORLD).set("key", "value")
    dist.destroy_process_group()
    gc.collect()
    socket.create_server(address).close()  # It raises if the store still listens there.


def test_the_store_ends_with_the_group(jobs):
    jobs.succeed(drops_its_store, 1)


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "use_pg_for_symm_mem_rendezvous"), reason="this torch has no such setting"
)
@pytest.mark.ranks(2)
def test_symmetric_memory_meets_through_the_group_only_where_its_calls_reach_us():
    group = dist.new_group()
    assert not group.use_pg_for_symm_mem_rendezvous
    group.use_pg_for_symm_mem_rendezvous = True
    assert group.use_pg_for_symm_mem_rendezvous
    seen_by_cpp = dist.ProcessGroup.use_pg_for_symm_mem_rendezvous.fget(group)
    assert seen_by_cpp == (torch.__version__ >= "2.14")
    if seen_by_cpp:
        gathered = torch.empty(2)
        dist.ProcessGroup._allgather_base(group, gathered, torch.tensor([1.0 + group.rank()])).wait()
        assert gathered.tolist() == [1, 2]
