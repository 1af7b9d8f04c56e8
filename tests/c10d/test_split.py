"""`split_group`: the members, names and settings of child groups, and their independence."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import all_reduce, caught, line_of, verdict_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import hangless
from hangless import Options, get_options, split_group


def members_of(group):
    gathered = torch.empty(group.size(), dtype=torch.int64)
    dist.all_gather(list(gathered.split(1)), torch.tensor([dist.get_rank()]), group)
    assert gathered.tolist() == dist.get_process_group_ranks(group)
    assert gathered[dist.get_rank(group)] == dist.get_rank()
    return gathered.tolist()


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.integration
@pytest.mark.ranks(4)
def test_ranks_are_relative_to_the_parent_and_keep_their_order():
    rank = dist.get_rank()
    child = split_group([[3, 0, 2]])
    if rank == 1:
        assert child is None
        return
    assert members_of(child) == [3, 0, 2]
    grandchild = split_group([[2, 0], [1]], child, description="pair")
    assert members_of(grandchild) == ([0] if rank == 0 else [2, 3])
    assert (grandchild.group_desc, dist.get_backend(grandchild)) == ("pair", "hangless")


@pytest.mark.ranks(4)
def test_names_agree_after_splits_that_left_ranks_out():
    partial = [split_group([[0, 1]]), split_group([[1]]), split_group([[0, 1]])]
    whole = [split_group([[0, 1, 2, 3]]), dist.new_group(), split_group([range(4)])]
    for group in whole:
        assert len(set(of_all_ranks(group.group_name))) == 1
        all_reduce(group)
    halves = split_group([[0, 1], [2, 3]])
    names = of_all_ranks(halves.group_name)
    assert names[0] == names[1] != names[2] == names[3]
    mine = [group.group_name for group in (*partial, *whole, halves) if group is not None]
    assert len(set(mine)) == len(mine)


@pytest.mark.ranks(2)
def test_settings_are_inherited_as_deep_copies():
    everyone = [[0, 1]]
    given = Options(warn_after=7, backend_options={"config": {"channels": [1, 2]}})
    pristine = copy.deepcopy(given)
    parent = split_group(everyone, timeout=timedelta(seconds=70), options=given)
    before = get_options(parent)

    plain = split_group(everyone, parent)
    own = split_group(everyone, parent, timeout=timedelta(seconds=80), options=Options(abort_timeout=1))
    nested = split_group(everyone, own)
    assert get_options(plain) == before
    assert get_options(nested) == get_options(own)
    assert (
        get_options(own).timeout.seconds,
        get_options(own).warn_after,
        get_options(own).abort_timeout,
    ) == (80, 7, 1)

    own._group.settings.backend_options["config"]["channels"].append(3)
    own._group.options.backend_options["config"]["channels"].append(3)
    get_options(parent).backend_options["config"].clear()
    own.set_timeout(timedelta(seconds=1000))
    assert given == pristine
    given.backend_options["config"]["channels"].clear()
    assert get_options(parent) == get_options(plain) == get_options(split_group(everyone, parent)) == before
    assert get_options(nested).backend_options == pristine.backend_options
    assert get_options(nested).timeout.seconds == 80


@pytest.mark.ranks(2)
def test_an_own_timeout_beats_the_parents_option():
    parent = split_group([[0, 1]], options=Options(timeout=50))
    assert get_options(split_group([[0, 1]], parent)).timeout.seconds == 50
    assert get_options(split_group([[0, 1]], parent, timeout=timedelta(seconds=9))).timeout.seconds == 9


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "lists", [[], [[]], [[0], []], [[0, 1], [1]], [[0, 0]], [[2]], [[-1]], [0, 1], [[0.5]], None]
)
def test_bad_lists_are_refused_before_anything_is_sent(lists):
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="split_ranks"):
            split_group(lists)
    all_reduce()


@pytest.mark.ranks(4)
def test_children_serve_ddp_and_device_meshes_and_go_in_any_order():
    rank = dist.get_rank()
    rows, columns = split_group([[0, 1], [2, 3]]), split_group([[0, 2], [1, 3]])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=columns)
    model(torch.tensor([float(rank)])).sum().backward()
    assert model.module.weight.grad.item() == rank % 2 + 1
    mesh = DeviceMesh.from_group([columns, rows], "cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    whole = torch.arange(16.0).view(4, 4)
    assert torch.equal(distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).full_tensor(), whole)

    grandchild = split_group([[1, 0]], rows)
    for group in [rows, columns][:: 1 if rank % 2 else -1]:
        dist.destroy_process_group(group)
    all_reduce(grandchild)
    all_reduce()


@pytest.mark.ranks(4)
def test_a_failed_child_leaves_its_parent_and_sibling_usable():
    child = split_group([[0, 1], [2, 3]])
    if dist.get_rank() == 0:
        hangless.abort(child)
    if dist.get_rank() < 2:
        assert caught(all_reduce, child).verdict.culprits == (0,)
    else:
        all_reduce(child)
    assert members_of(split_group([[3, 2, 1, 0]])) == [3, 2, 1, 0]


@pytest.mark.integration
@pytest.mark.ranks(3)
def test_torchs_own_split_group():
    child = dist.split_group(split_ranks=[[2, 0]], timeout=timedelta(seconds=44), group_desc="ends")
    if dist.get_rank() == 1:
        assert child == (dist.GroupMember.NON_GROUP_MEMBER if torch.__version__ >= "2.14" else None)
    else:
        assert (members_of(child), child.group_desc, get_options(child).timeout.seconds) == (
            [2, 0],
            "ends",
            44,
        )


def splits_differently(rank):
    split_group([[0, 1], [2]] if rank != 1 else [[0], [1, 2]])


def test_lists_that_differ_are_a_mismatch(jobs):
    message = verdict_of(jobs.run(splits_differently, 3), "mismatch", (1,))
    for expected in ("[[0, 1], [2]]", "[[0], [1, 2]]", line_of(splits_differently, "split_group")):
        assert expected in message
