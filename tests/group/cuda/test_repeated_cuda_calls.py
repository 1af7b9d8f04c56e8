"""The repeat path of CUDA calls must leave what the checked path leaves, and be left when it does not fit."""

import contextlib
import gc
import os
import random
import sys
import weakref
from datetime import timedelta
from operator import attrgetter

import nccl_group
import pytest
import torch
import torch.distributed as dist
from gpu_jobs import all_reduce, on_gpu
from jobs import until

from hangless.engines.nccl._launching import StreamComm
from hangless.record._reader import LedgerReader

DTYPES = (torch.float32, torch.int64)
OPS = (dist.ReduceOp.SUM, dist.ReduceOp.MAX)


def random_call(chance, rank):
    count, dtype, is_async = chance.choice((2, 4)), chance.choice(DTYPES), chance.random() < 0.5
    root, op, share = chance.randrange(2), chance.choice(OPS), chance.randrange(2)
    own, other, both = (on_gpu([rank + 1] * size, dtype) for size in (count, count, 2 * count))
    splits = [share, count - share] if rank == 0 else [count - share, share]
    named = {"async_op": is_async}
    work = chance.choice(
        [
            lambda: dist.all_reduce(own, op, **named),
            lambda: dist.reduce(own, root, op, **named),
            lambda: dist.broadcast(own, root, **named),
            lambda: dist.all_gather(list(both.chunk(2)), own, **named),
            lambda: dist.reduce_scatter(own, list(both.chunk(2)), op, **named),
            lambda: dist.gather(own, list(both.chunk(2)) if rank == root else None, root, **named),
            lambda: dist.all_to_all_single(other, own, splits, splits, **named),
            lambda: (dist.isend if rank == root else dist.irecv)(own, 1 - rank),
        ]
    )()
    if work:
        work.wait()
    return [tensor.tolist() for tensor in (own, other, both)]


def counted_checks():
    """A list that grows with each call that takes the checked path."""
    checked = []
    launch = StreamComm.launch
    StreamComm.launch = lambda *args: checked.append(None) or launch(*args)
    return checked


def makes_seeded_calls(rank, may_repeat):
    group = dist.group.WORLD._group
    group.allows_shortcut = may_repeat
    checked, chance = counted_checks(), random.Random(1)
    results = [random_call(chance, rank) for _ in range(300)]
    until(dist.group.WORLD._is_idle)
    snapshot = LedgerReader(os.dup(group.context.ledger.fd)).snapshot(1000)
    # The other fields depend on when the calls were polled.
    what = ("kind", "dtype", "count", "reduce_op", "peer", "signature")
    fields = attrgetter("id", "seq", "state", "site", "timeout", "tag", *what)
    records = [fields(call) for call in snapshot.operations if call.on_stream]
    return results, records, len(checked)


def test_both_paths_give_the_same_results_and_records(gpus):
    repeated, checked = (gpus.succeed(makes_seeded_calls, 2, may_repeat) for may_repeat in (True, False))
    for (results, records, checks), (expected_results, expected_records, all_checks) in zip(
        repeated, checked, strict=True
    ):
        assert results == expected_results
        assert records == expected_records and len(records) == 301
        assert checks < all_checks / 2


def leaves_the_path(rank):
    tensor = all_reduce()
    checked = counted_checks()
    dist.all_reduce(tensor)
    assert not checked
    options = dist.AllreduceOptions()
    options.asyncOp, options.timeout = False, timedelta(seconds=77)
    dist.group.WORLD.allreduce([tensor], options)
    with torch.autograd.profiler.profile():
        dist.all_reduce(tensor)
    dist.all_reduce(tensor.as_subclass(type("Subclass", (torch.Tensor,), {})))
    assert len(checked) == 3
    nccl_group.calls.clear()
    dist.all_reduce(torch.zeros(4))
    assert not nccl_group.calls
    return tensor.tolist()


def test_a_timeout_a_profiler_a_subclass_and_the_cpu_get_the_checked_path(gpus):
    assert [outcome.value for outcome in gpus.run(leaves_the_path, 2)] == [[32] * 4] * 2, gpus.output_so_far()


def is_refused_on_a_repeat(rank):
    if rank == 0:
        with pytest.raises(ValueError, match="contiguous"):
            dist.all_reduce(on_gpu([1] * 8)[::2])
    return all_reduce().tolist(), dist.group.WORLD._group.cuda.comm.issued


def test_a_repeat_that_nccl_refuses_leaves_the_group_in_step(gpus):
    assert gpus.succeed(is_refused_on_a_repeat, 2) == [([2] * 4, 2)] * 2


def runs_out_of_memory(rank, may_repeat):
    dist.group.WORLD._group.allows_shortcut = may_repeat
    references = []

    def step():
        activations = on_gpu([0] * 100)
        references.append(weakref.ref(activations))
        all_reduce()

    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    gc.disable()
    nccl_group.Group.allreduce = refuse
    with contextlib.suppress(torch.OutOfMemoryError):
        step()
    return references[0]() is None


@pytest.mark.parametrize("may_repeat", [False, True])
def test_a_caught_error_keeps_none_of_the_steps_tensors(gpus, may_repeat):
    assert gpus.succeed(runs_out_of_memory, 1, may_repeat) == [True]


def repeats_many_times(rank):
    comm = dist.group.WORLD._group.cuda.comm
    tensor = on_gpu([0] * 4)

    def references():
        for _ in range(50):
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
        until(dist.group.WORLD._is_idle)
        tensor.tolist()
        gc.collect()
        shared = [tensor, comm, comm.lock, comm._inside, comm.communicator.group, *comm._streams.values()]
        infos = [info for info, _ in comm.repeats.values()]
        return [sys.getrefcount(each) for each in shared + infos]

    references()
    return references() == references()


def test_repeats_leak_no_reference(gpus):
    assert gpus.succeed(repeats_many_times, 1) == [True]
