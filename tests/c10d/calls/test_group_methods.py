"""The ProcessGroup's own methods in each of their forms, and the rest of torch.distributed."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from c10d.calls.seeded_calls import Case

import hangless

pytestmark = [pytest.mark.ranks(2), pytest.mark.integration]
MAX, MINUTE = dist.ReduceOp.MAX, timedelta(minutes=1)


def options(kind, **fields):
    made = getattr(torch._C._distributed_c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def check(name, arguments):
    """Passes them by position, by name, and split anywhere between."""
    for cut in range(len(arguments(Case(0, 4))) + 1):
        case = Case(cut, 4, op="MAX")
        items = list(arguments(case).items())
        method = getattr(dist.group.WORLD, name)
        case.works.append(method(*[value for _, value in items[:cut]], **dict(items[cut:])))
        case.verify()


def everywhere(case):
    return case.tensor(case.values(case.rank), case.reduced())


def at_rank_1(case):
    return case.tensor(case.values(case.rank), case.reduced() if case.rank == 1 else None)


def from_rank_1(case):
    return case.tensor(case.values(case.rank), case.values(1))


def mine(case):
    return case.tensor(case.values(case.rank))


def gathered(case):
    return [case.tensor(after=case.values(rank)) for rank in case.ranks]


def parts(case):
    return [case.tensor(case.values(case.rank, to)) for to in case.ranks]


def joined(case):
    return case.tensor(torch.cat([case.values(case.rank, to) for to in case.ranks]))


def my_total(case):
    return case.tensor(after=case.reduced(case.rank))


def my_part(case):
    return case.tensor(after=case.values(1, case.rank))


def test_reductions():
    check("allreduce", lambda c: {"tensors": [everywhere(c)], "opts": options("Allreduce", reduceOp=MAX)})
    check("allreduce", lambda c: {"tensors": [everywhere(c)], "op": MAX, "timeout": None})
    check("allreduce", lambda c: {"tensor": everywhere(c), "op": dist.ReduceOp(MAX), "timeout": MINUTE})
    coalesced = options("AllreduceCoalesced", reduceOp=MAX)
    check("allreduce_coalesced", lambda c: {"tensors": [everywhere(c), everywhere(c)], "opts": coalesced})
    check(
        "reduce", lambda c: {"tensors": [at_rank_1(c)], "opts": options("Reduce", reduceOp=MAX, rootRank=1)}
    )
    check("reduce", lambda c: {"tensor": at_rank_1(c), "root": 1, "op": MAX, "timeout": MINUTE})
    opts = options("ReduceScatter", reduceOp=MAX)
    check(
        "reduce_scatter",
        lambda c: {"output_tensors": [my_total(c)], "input_tensors": [parts(c)], "opts": opts},
    )
    check("reduce_scatter", lambda c: {"output": my_total(c), "input": parts(c), "op": MAX})
    check(
        "_reduce_scatter_base",
        lambda c: {"outputTensor": my_total(c), "inputTensor": joined(c), "opts": opts},
    )
    check(
        "reduce_scatter_tensor_coalesced",
        lambda c: {"outputs": [my_total(c)], "inputs": [joined(c)], "opts": opts},
    )


def test_copies():
    root = dist.get_rank() == 1
    check("broadcast", lambda c: {"tensors": [from_rank_1(c)], "opts": options("Broadcast", rootRank=1)})
    check("broadcast", lambda c: {"tensor": from_rank_1(c), "root": 1, "timeout": MINUTE})
    check("allgather", lambda c: {"output_tensors": [gathered(c)], "input_tensors": [mine(c)]})
    check("allgather", lambda c: {"output_tensors": gathered(c), "input_tensor": mine(c), "timeout": MINUTE})
    check(
        "gather",
        lambda c: {"output_tensors": gathered(c) if root else [], "input_tensor": mine(c), "root": 1},
    )
    check(
        "scatter",
        lambda c: {"output_tensor": my_part(c), "input_tensors": parts(c) if root else [], "root": 1},
    )
    check("barrier", lambda c: {"timeout": MINUTE})
    check("barrier", lambda c: {"opts": options("Barrier")})

    def exchange(case):
        output = case.tensor(after=torch.cat([case.values(rank, case.rank) for rank in case.ranks]))
        splits = {"output_split_sizes": [], "input_split_sizes": [4, 4]}
        return {"output": output, "input": joined(case), **splits, "timeout": MINUTE}

    check("alltoall_base", exchange)


def test_the_default_is_a_sum():
    case = Case(1, 4)
    case.works.append(dist.group.WORLD.allreduce(everywhere(case)))
    case.verify()


def test_coalesced_calls_may_mix_dtypes():
    cases = [Case(seed, 5, dtype) for seed, dtype in enumerate([torch.int8, torch.float64, torch.int8])]
    with dist._coalescing_manager():
        for case in cases:
            dist.all_reduce(everywhere(case))
    wholes = [case.tensor(after=torch.cat([case.values(0), case.values(1)])) for case in cases]
    dist.group.WORLD.allgather_into_tensor_coalesced(wholes, [mine(case) for case in cases]).wait()
    for case in cases:
        case.verify()


def test_barriers_wait_for_every_rank(tmp_path):
    barriers = [
        dist.barrier,
        lambda: dist.barrier(async_op=True).wait(),
        dist.monitored_barrier,
        lambda: dist.monitored_barrier(timeout=MINUTE, wait_all_ranks=True),
        lambda: dist.group.WORLD.monitored_barrier(MINUTE),
    ]
    for index, barrier in enumerate(barriers):
        (tmp_path / f"{index} {dist.get_rank()}").touch()
        barrier()
        assert (tmp_path / f"{index} {1 - dist.get_rank()}").exists()


def test_what_torch_knows_about_the_group():
    group, c10d = dist.group.WORLD, dist.distributed_c10d
    assert dist.get_backend() == group.name() == "hangless"
    assert dist.get_backend_config() == "cpu:hangless" + ",cuda:hangless" * dist.is_nccl_available()
    assert dist.is_backend_available("hangless")
    assert group._device_types == [torch.device("cpu")]
    assert c10d._resolve_process_group(group.group_name) is group
    assert dist.ProcessGroup.unbox(group.boxed()) is group
    assert group.group_desc == "default_pg"
    assert group._get_backend(torch.device("cpu")).name() == "hangless"
    if hasattr(dist, "get_backend_impl"):
        assert dist.get_backend_impl().name() == "hangless"
    group.get_group_store().set(f"from {group.rank()}", "hello")
    assert group.get_group_store().get(f"from {1 - group.rank()}") == b"hello"
    before = group._get_sequence_number_for_group()
    dist.barrier()
    assert group._get_sequence_number_for_group() == before + 1


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_setting_the_timeout():
    setters = [dist.group.WORLD.set_timeout, dist.distributed_c10d._set_pg_timeout]
    for minutes, set_timeout in enumerate([*setters, getattr(dist, "set_timeout", setters[0])], 2):
        set_timeout(minutes * MINUTE)
        assert hangless.get_options().timeout == minutes * MINUTE
