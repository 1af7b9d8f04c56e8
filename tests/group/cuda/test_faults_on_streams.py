"""Faults during calls on CUDA tensors. These scenarios also run on a real GPU."""

import os
import pickle
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, all_reduce, keep_stream_busy, meet_on_cpu, on_gpu, set_timeout, warm_up
from jobs import LIMIT, LONG, caught, die, is_waiting, line_of, until, verdict_of

import hangless


def read_a_sum():
    return all_reduce().tolist()


def last_rank_goes(rank, how):
    if rank < dist.get_world_size() - 1:
        return read_a_sum()
    if how == "died":
        die()
    if how == "raised":
        raise ZeroDivisionError("no batches left")
    if how == "aborted":
        hangless.abort(reason="the loss is NaN")
    if how == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    if how == "absent":
        time.sleep(LONG)
    return None


@pytest.mark.parametrize("how", [pytest.param("died", marks=pytest.mark.integration), "exited", "raised"])
@pytest.mark.full_exit
def test_a_script_that_reads_a_result_gets_the_verdict_instead(gpus, how):
    outcomes = gpus.run(last_rank_goes, 3, how, ranks=[0, 1])
    verdict_of(outcomes, how, (2,))
    assert [outcome.exit_code for outcome in outcomes] == [1, 1]


def test_an_abort_reaches_the_peers(gpus):
    assert "the loss is NaN" in verdict_of(gpus.run(last_rank_goes, 2, "aborted", ranks=[0]), "aborted", (1,))


@pytest.mark.parametrize("how", ["absent", "frozen"])
def test_a_rank_whose_host_never_calls_is_named_at_the_timeout(gpus, how):
    verdict_of(gpus.run(last_rank_goes, 2, how, ranks=[0], timeout=1), how, (1,))


@pytest.mark.parametrize("how", ["died", "absent"])
@pytest.mark.full_exit
def test_a_rank_that_is_missing_at_the_first_call_is_named(gpus, how):
    outcomes = gpus.run(last_rank_goes, 2, how, ranks=[0], warm=False, timeout=1 if how == "absent" else LONG)
    verdict_of(outcomes, how, (1,))
    assert outcomes[0].exit_code == 1


def stuck_stream(rank):
    tensor = on_gpu([1])  # Later, the copy would keep the host from making its call.
    if rank == 1:
        keep_stream_busy(LIMIT)
    dist.all_reduce(tensor)
    return tensor.item()


def test_a_stream_that_is_stuck_behind_a_kernel_is_told_from_an_absent_host(gpus):
    message = verdict_of(gpus.run(stuck_stream, 2, ranks=[0], timeout=1, abort_timeout=2), "frozen", (1,))
    assert "stuck behind earlier work on the GPU" in message


def sizes_differ(rank):
    dist.all_reduce(tensor := on_gpu([1] * (2**20 if rank == 2 else 2**19)))
    tensor.tolist()
    meet_on_cpu()


def ops_differ(rank):
    dist.all_reduce(on_gpu([1]), dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)
    while True:
        read_a_sum()
        time.sleep(0.05)


@pytest.mark.parametrize("scenario", [sizes_differ, ops_differ])
def test_a_mismatch_is_found_in_the_background(gpus, scenario):
    verdict_of(gpus.run(scenario, 3), "mismatch", (2,))


def strictly(rank):
    warm_up()
    dist.all_to_all_single(on_gpu([0] * 3), on_gpu([1] * 3))
    tensor = on_gpu([rank])
    error = caught(lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM))
    assert tensor.tolist() == [rank]
    return error


def test_strict_finds_a_mismatch_before_the_launch(gpus):
    outcomes = gpus.run(strictly, 3, strict=1)
    assert line_of(strictly, "caught(") in verdict_of(outcomes, "mismatch", (2,))
    assert not any(outcome.error for outcome in outcomes)


def crossed_groups(rank, is_async):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        warm_up(group)
    tensors = [on_gpu([1] * 4) for _ in groups]
    first, second = groups[:: 1 - 2 * rank]
    if is_async:
        dist.all_reduce(tensors[0], group=first, async_op=True)
        dist.all_reduce(tensors[0], group=first, async_op=True).wait()
    else:
        dist.all_reduce(tensors[0], group=first)
    dist.all_reduce(tensors[1], group=second)
    return tensors[1].tolist()


@pytest.mark.parametrize("is_async", [False, True])
def test_groups_called_in_different_orders_on_one_stream_are_a_deadlock(gpus, is_async):
    verdict_of(gpus.run(crossed_groups, 2, is_async), "deadlock", ())


def told_once(rank):
    other = dist.new_group()
    warm_up(other)
    meet_on_cpu()
    if rank == 1:
        time.sleep(LONG)
    errors = []

    def read_on_a_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            errors.append(caught(lambda: all_reduce(other).tolist()))

    set_timeout(1)
    set_timeout(1, other)
    thread = threading.Thread(target=read_on_a_stream)
    thread.start()
    error = caught(read_a_sum)
    thread.join()
    assert type(error) is hangless.CollectiveError
    assert pickle.loads(pickle.dumps(error)).verdict == error.verdict
    assert errors[0].verdict.culprits == (1,)
    assert caught(all_reduce).verdict == caught(meet_on_cpu).verdict == error.verdict
    torch.cuda.synchronize()
    assert on_gpu([5]).item() == 5
    dist.destroy_process_group()
    return error


@pytest.mark.integration
@pytest.mark.full_exit
def test_each_thread_that_issued_work_is_told_once(gpus):
    [outcome] = gpus.run(told_once, 2, ranks=[0])
    verdict_of([outcome], "absent", (1,))
    assert (outcome.exit_code, outcome.error) == (0, None)


def waits_on_the_host(rank):
    if rank == 1:
        time.sleep(LONG)
    work = dist.all_reduce(on_gpu([1] * 4), async_op=True)
    error = caught(work.wait)
    assert work.is_completed() and not work.is_success() and work.exception().verdict == error.verdict
    return error


def test_blocking_wait_raises_in_the_wait(gpus):
    outcomes = gpus.run(waits_on_the_host, 2, ranks=[0], timeout=1, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    verdict_of(outcomes, "absent", (1,))
    assert outcomes[0].error is None


def interrupted(rank):
    if rank == 0:
        try:
            print("reading", flush=True)
            read_a_sum()
        except KeyboardInterrupt:
            torch.cuda.synchronize()
            return "interrupted"
    return read_a_sum() if rank == 1 else time.sleep(LONG)


@pytest.mark.full_exit
def test_ctrl_c_ends_a_wait_for_the_stream(gpus):
    ranks = gpus.start(interrupted, 3)
    until(lambda: "reading" in ranks.output(0) and is_waiting(ranks.pids[0], gpus.folder, "all_reduce"))
    ranks.processes[0].send_signal(signal.SIGINT)
    first, second = ranks.wait(LIMIT, [0, 1])
    assert first.value == "interrupted", first.output
    verdict_of([second], "aborted", (0,))


def abandons_calls(rank):
    dist.all_reduce(on_gpu([1] * 4), async_op=True).wait()
    torch.cuda.synchronize()
    if rank == 1:
        time.sleep(LONG)
    side, tensors = torch.cuda.Stream(), [on_gpu([1] * 4), on_gpu([1] * 4)]
    dist.all_reduce(tensors[0])
    with torch.cuda.stream(side):
        dist.all_reduce(tensors[1], async_op=True)
    dist.destroy_process_group()
    assert on_gpu([5]).item() == 5
    torch.cuda.synchronize()
    return torch.cuda.current_stream().cuda_stream, side.cuda_stream


@pytest.mark.integration
@pytest.mark.full_exit
def test_a_kernel_runs_after_destroy_and_the_log_names_the_streams(gpus):
    [outcome] = gpus.run(abandons_calls, 2, ranks=[0], abort_timeout=gpus.abort_timeout)
    assert outcome.exit_code == 0, outcome.output
    current, side = outcome.value
    [line] = re.findall("hangless: aborted group.*", outcome.output)
    assert (
        f"engine nccl, device cuda:0, 1 call issued on stream {current:#x}, "
        f"1 call issued on stream {side:#x} (NCCL ran that on an internal stream), "
        "last enqueued operation 4, last completed 2"
    ) in line


def shrinks(rank):
    if rank == 0:
        die()
    caught(read_a_sum)
    hangless.shrink()
    assert dist.group.WORLD.bound_device_id == GPU
    return read_a_sum()


def test_the_survivors_shrink_and_go_on(gpus):
    outcomes = gpus.run(shrinks, 3, ranks=[1, 2], init={"device_id": GPU})
    assert [outcome.value for outcome in outcomes] == [[2] * 4] * 2, gpus.output_so_far()
