"""Healthy calls on CUDA tensors. These scenarios also run on a real GPU."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, all_reduce, keep_stream_busy, meet_on_cpu, on_gpu, set_timeout, warm_up
from jobs import until

import hangless

_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_from = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def zeros(count):
    return on_gpu([0] * count)


def values(tensors):
    return [tensor.tolist() for tensor in tensors]


def every_call(rank, is_async):
    size = dist.get_world_size()
    ranks, total = list(range(size)), sum(range(size))

    def call(function, *args, **named):
        work = function(*args, async_op=is_async, **named)
        assert (work is not None) == is_async
        assert not is_async or work.wait()

    call(dist.all_reduce, tensor := on_gpu([rank, 1]))
    assert tensor.tolist() == [total, size]
    call(dist.all_reduce, tensor := on_gpu([rank], torch.int64), dist.ReduceOp.MAX)
    assert tensor.tolist() == [size - 1]
    call(dist.all_reduce, tensor := on_gpu([2 * rank]), dist.ReduceOp.AVG)
    assert tensor.item() == pytest.approx(size - 1)
    call(dist.broadcast, tensor := on_gpu([rank]), 1)
    assert tensor.tolist() == [1]
    call(dist.reduce, tensor := on_gpu([rank]), 1)
    assert rank != 1 or tensor.tolist() == [total]
    call(dist.all_gather, parts := [zeros(1) for _ in ranks], on_gpu([rank]))
    assert values(parts) == [[r] for r in ranks]
    call(dist.all_gather, parts := [zeros(r + 1) for r in ranks], on_gpu([rank] * (rank + 1)))
    assert values(parts) == [[r] * (r + 1) for r in ranks]
    call(_gather_into, tensor := zeros(size), on_gpu([rank]))
    assert tensor.tolist() == ranks
    call(dist.reduce_scatter, tensor := zeros(1), [on_gpu([r]) for r in ranks])
    assert tensor.tolist() == [size * rank]
    call(_reduce_scatter_from, tensor := zeros(1), on_gpu(ranks))
    assert tensor.tolist() == [size * rank]
    call(dist.gather, on_gpu([rank]), parts := [zeros(1) for _ in ranks] if rank == 1 else None, 1)
    assert rank != 1 or values(parts) == [[r] for r in ranks]
    call(dist.scatter, tensor := zeros(1), [on_gpu([r]) for r in ranks] if rank == 1 else None, 1)
    assert tensor.tolist() == [rank]
    call(dist.all_to_all, parts := [zeros(1) for _ in ranks], [on_gpu([10 * rank + r]) for r in ranks])
    assert values(parts) == [[10 * r + rank] for r in ranks]
    call(dist.all_to_all_single, tensor := zeros(size), on_gpu([rank] * size))
    assert tensor.tolist() == ranks
    sent = on_gpu([rank] * (total + size))
    call(
        dist.all_to_all_single,
        tensor := zeros(size * (rank + 1)),
        sent,
        [rank + 1] * size,
        [r + 1 for r in ranks],
    )
    assert tensor.tolist() == [r for r in ranks for _ in range(rank + 1)]
    call(dist.barrier, device_ids=[0])
    call(dist.barrier)

    tensor = on_gpu([rank])
    if rank < 2 and is_async:
        (dist.isend, dist.irecv)[rank](tensor, 1 - rank).wait()
    elif rank < 2:
        (dist.send, dist.recv)[rank](tensor, 1 - rank)
    assert rank != 1 or tensor.tolist() == [0]


def every_call_both_ways(rank):
    for is_async in (False, True, False):
        every_call(rank, is_async)


@pytest.mark.integration
@pytest.mark.parametrize("size", [2, 3])
def test_every_call_gives_its_result(gpus, size):
    gpus.succeed(every_call_both_ways, size, warm=False)


def methods(rank):
    group = dist.group.WORLD
    group.allreduce(tensor := on_gpu([rank]), dist.ReduceOp.MAX).wait()
    assert tensor.tolist() == [1]
    group.allreduce(tensor=(tensor := on_gpu([1]))).wait()
    assert tensor.tolist() == [2]
    group.allreduce(tensors=[tensor], opts=dist.AllreduceOptions()).wait()
    assert tensor.tolist() == [4]
    group.broadcast(tensor := on_gpu([rank]), root=1).wait()
    assert tensor.tolist() == [1]
    group.reduce(tensor := on_gpu([rank + 1]), 0, dist.ReduceOp.MAX).wait()
    assert tensor.tolist() == [2]
    group.allgather(parts := [zeros(1), zeros(1)], on_gpu([rank])).wait()
    assert values(parts) == [[0], [1]]
    group.allgather(parts := [zeros(1), zeros(1)], input_tensor=on_gpu([rank])).wait()
    assert values(parts) == [[0], [1]]
    group._allgather_base(output=(tensor := zeros(2)), input=on_gpu([rank])).wait()
    assert tensor.tolist() == [0, 1]
    sizes = {"output_split_sizes": [1, 1], "input_split_sizes": [1, 1]}
    group.alltoall_base(tensor := zeros(2), on_gpu([rank, rank]), **sizes).wait()
    assert tensor.tolist() == [0, 1]
    group.allreduce_coalesced(tensors=(parts := [on_gpu([1]), on_gpu([2, 3])])).wait()
    assert values(parts) == [[2], [4, 6]]
    parts = [zeros(2), zeros(4)]
    group.allgather_into_tensor_coalesced(outputs=parts, inputs=[on_gpu([rank]), on_gpu([5, rank])]).wait()
    assert values(parts) == [[0, 1], [5, 0, 5, 1]]
    group.reduce_scatter_tensor_coalesced(parts := [zeros(1)], [on_gpu([1, 2])]).wait()
    assert values(parts) == [[2 * rank + 2]]

    work = group.allreduce([tensor := on_gpu([3])])
    assert isinstance(work, dist.Work)
    assert work.get_future().wait()[0].data_ptr() == tensor.data_ptr()
    until(work.is_completed)
    assert work.is_success() and work.exception() is None
    assert values(work.result()) == [[6]]


@pytest.mark.integration
def test_the_groups_methods_take_every_form(gpus):
    gpus.succeed(methods, 2)


def coalesced(rank):
    size = dist.get_world_size()
    for _ in range(2):
        received = zeros(2)
        ring = [
            dist.P2POp(dist.isend, on_gpu([rank, 1]), (rank + 1) % size),
            dist.P2POp(dist.irecv, received, (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert received.tolist() == [(rank - 1) % size, 1]
    for device in (None, GPU):
        parts = [on_gpu([1]), on_gpu([2])]
        with dist._coalescing_manager(device=device):
            for tensor in parts:
                dist.all_reduce(tensor)
        assert values(parts) == [[size], [2 * size]]


@pytest.mark.integration
def test_batches_are_launched_as_one_group(gpus):
    gpus.succeed(coalesced, 3)


def bad_arguments(rank):
    if rank == 0:
        for call in (
            lambda: _gather_into(zeros(3), zeros(1)),
            lambda: dist.all_to_all_single(zeros(3), zeros(3)),
            lambda: dist.group.WORLD.broadcast(zeros(1), 5),
            lambda: dist.group.WORLD.allreduce([zeros(1)], "sum"),
            lambda: dist.group.WORLD.send([zeros(1)], 5, 0),
            lambda: dist.recv(zeros(1)),
        ):
            with pytest.raises((ValueError, TypeError, RuntimeError)) as raised:
                call()
            assert not isinstance(raised.value, hangless.CollectiveError)
    every_call(rank, False)


def test_bad_arguments_leave_the_group_usable(gpus):
    gpus.succeed(bad_arguments, 2)


def streams(rank):
    """Rank 1 calls only once rank 0 is past its own calls, so those cannot have waited."""
    dist.all_reduce(zeros(4), async_op=True).wait()
    side, first, second = torch.cuda.Stream(), on_gpu([1] * 4), on_gpu([2] * 4)
    torch.cuda.synchronize()
    if rank == 1:
        meet_on_cpu()
    with torch.cuda.stream(side):
        dist.all_reduce(first)
        work = dist.all_reduce(second, async_op=True)
        work.wait()
    if rank == 0:
        assert not work.is_completed()
        torch.cuda.current_stream().synchronize()
        meet_on_cpu()
    with torch.cuda.stream(side):
        assert values([first, second]) == [[2] * 4, [4] * 4]


def test_calls_only_enqueue_and_wait_only_orders_the_current_stream(gpus):
    gpus.succeed(streams, 2)


def queued(rank):
    tensor = on_gpu([1])
    keep_stream_busy(1.5)
    dist.all_reduce(tensor)
    assert tensor.item() == 2


def test_a_call_queued_behind_a_long_kernel_is_no_alarm(gpus):
    gpus.succeed(queued, 2, timeout=1, warn_after=1)


def graphs(rank):
    tensor, graph, side = on_gpu([1]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        earlier = all_reduce()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        time.sleep(0.5)  # The watchdog has its rounds meanwhile, with a call still to be looked at.
        dist.all_reduce(tensor, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert tensor.tolist() == [16]
    assert earlier.tolist() == [2] * 4
    warm_up()
    del graph
    gc.collect()


def test_a_graph_captures_calls_and_replays_them(gpus):
    gpus.succeed(graphs, 2)


def inference(rank):
    with torch.inference_mode():
        dist.all_gather(parts := [zeros(1), zeros(1)], on_gpu([rank]))
        assert values(parts) == [[0], [1]]


def test_a_first_call_works_in_inference_mode(gpus):
    gpus.succeed(inference, 2, warm=False)


def many(rank):
    set_timeout(20)
    tensor = on_gpu([rank])
    for _ in range(600):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    assert tensor.item() == 1


def test_more_calls_than_the_ledger_holds_can_be_in_flight(gpus):
    gpus.succeed(many, 2, buffer_size=50)
