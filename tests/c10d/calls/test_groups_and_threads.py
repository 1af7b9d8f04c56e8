"""Calls on subgroups, on a hangless group in a Gloo world, and from several threads at once."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from c10d.calls import seeded_calls as calls
from c10d.calls.local_reference import assert_same_bits, values
from c10d.calls.seeded_calls import Case, run_a_mix

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def check_global_ranks(group, members):
    rank = dist.get_rank()
    assert dist.get_process_group_ranks(group) == members
    assert (group.rank(), group.size()) == (members.index(rank), len(members))
    gathered, tensor = [None] * len(members), values(5, torch.int32, rank)
    dist.all_gather_object(gathered, rank, group)
    dist.broadcast(tensor, members[-1], group)
    assert gathered == members
    assert_same_bits(tensor, values(5, torch.int32, members[-1]))
    if rank == members[-1]:
        dist.send(tensor, members[0], group)
    elif rank == members[0]:
        assert dist.recv(tensor, group=group) == members[-1]


@pytest.mark.ranks(5)
def test_overlapping_groups():
    for seed, members in enumerate([[0, 1, 2], [4, 2], [1, 3, 4, 0]]):
        group = dist.new_group(members)
        if dist.get_rank() in members:
            assert dist.get_backend(group) == "hangless"
            check_global_ranks(group, sorted(members))
            run_a_mix(seed, 12, group)
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:
        group = dist.new_group([3, 0, 2], sort_ranks=False)
        if dist.get_rank() in (3, 0, 2):
            check_global_ranks(group, [3, 0, 2])
            run_a_mix(3, 12, group)
    run_a_mix(4, 12, dist.new_subgroups_by_enumeration([[0, 3], [1, 2, 4]])[0])
    run_a_mix(5, 12, dist.new_subgroups(1)[0])
    # Last, because newer versions of torch number later groups differently on the ranks that skip this.
    if dist.get_rank() in (1, 4):
        check_global_ranks(dist.new_group([1, 4], use_local_synchronization=True), [1, 4])


@pytest.mark.integration
@pytest.mark.ranks(3, backend="gloo")
def test_a_subgroup_of_a_gloo_world():
    group = dist.new_group([0, 2], backend="hangless")
    if dist.get_rank() != 1:
        check_global_ranks(group, [0, 2])
        run_a_mix(6, 20, group)
    run_a_mix(7, 20, dist.new_group(backend="hangless"))
    Case(8, 9, torch.int32).start(calls.all_reduce).verify()


@pytest.mark.ranks(3)
def test_groups_are_independent():
    groups = [None, dist.new_group(), dist.new_group()]
    cases = [Case(seed, 400_000, group=group) for seed, group in enumerate(groups)]
    # Each rank starts with another group.
    for case in cases[dist.get_rank() :] + cases[: dist.get_rank()]:
        case.asynchronous = True
        case.start(calls.all_reduce)
    for case in cases:
        case.verify()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run_a_mix, range(3), [25] * 3, groups))


@pytest.mark.ranks(2)
def test_threads_share_a_group():
    rank = dist.get_rank()

    def exchange(tag):
        for turn, count in enumerate([3, 3000, 200_000] * 8):
            tensor = values(count, torch.int32, tag, turn, rank)
            (dist.send if turn % 2 == rank else dist.recv)(tensor, 1 - rank, tag=tag)
            assert_same_bits(tensor, values(count, torch.int32, tag, turn, turn % 2))

    with ThreadPoolExecutor(4) as threads:
        exchanges = threads.map(exchange, range(1, 4))
        run_a_mix(9, 40)
        list(exchanges)
        # One thread issues, and several wait.
        cases = [Case(seed, 100_000).start(calls.all_reduce) for seed in range(8)]
        list(threads.map(Case.verify, cases + cases))
