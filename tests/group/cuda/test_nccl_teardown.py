"""Aborts, and what becomes of a process that does not take its error."""

import _thread
import gc
import sys
import threading
import time
from queue import SimpleQueue
from unittest import mock

import nccl_double
import pytest
import torch
import torch.distributed as dist
from gpu_jobs import all_reduce, keep_stream_busy, meet_on_cpu, on_gpu, warm_up
from jobs import LIMIT, LONG, caught, die, until, verdict_of

import hangless

pytestmark = pytest.mark.full_exit


def out_of_reach(rank, seconds):
    if rank == 1:
        die()
    all_reduce()
    keep_stream_busy(seconds)
    return torch.cuda.current_stream().synchronize()


@pytest.mark.parametrize("mode", [None, "1", "3"])
def test_the_modes_that_kill_end_a_process_that_cannot_get_its_error(gpus, mode):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": mode} if mode else {}
    [outcome] = gpus.run(out_of_reach, 2, LONG, ranks=[0], abort_timeout=0.3, env=env)
    assert (outcome.exit_code, outcome.error) == (1, None)
    assert "hangless: ending rank 0" in outcome.output and "rank 1 died" in outcome.output


@pytest.mark.parametrize(
    "env", [{"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, {"NCCL_ASYNC_ERROR_HANDLING": "2"}], ids=["0", "2"]
)
def test_the_other_modes_wait_for_it(gpus, env):
    verdict_of(gpus.run(out_of_reach, 2, 0.8, ranks=[0], abort_timeout=0.2, env=env), "died", (1,))


def goes_on(rank):
    if rank == 1:
        die()
    error = caught(lambda: all_reduce().tolist())
    time.sleep(0.8)
    return error


def test_a_process_that_took_its_error_lives_on(gpus):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    outcomes = gpus.run(goes_on, 2, ranks=[0], abort_timeout=0.3, env=env)
    verdict_of(outcomes, "died", (1,))
    assert outcomes[0].exit_code == 0


def issues_from_a_foreign_thread(rank):
    if rank == 1:
        meet_on_cpu()
        die()
    tasks, results = SimpleQueue(), SimpleQueue()

    def serve():
        threading.current_thread()  # As logging would. Python then lists it, though it did not start it.
        for task in iter(tasks.get, None):
            results.put(task())

    _thread.start_new_thread(serve, ())
    tasks.put(all_reduce)
    tensor = results.get()
    error = caught(lambda: (meet_on_cpu(), tensor.tolist()))
    tasks.put(lambda: "a later step")
    assert results.get(timeout=10) == "a later step"
    return error


def test_a_thread_that_python_does_not_own_is_left_alone(gpus):
    verdict_of(gpus.run(issues_from_a_foreign_thread, 2, ranks=[0]), "died", (1,))


def leaves_three_groups(rank, how):
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
    for group in groups:
        warm_up(group)
    if rank == 1:
        time.sleep(LONG)
    nccl_double.aborts.together = threading.Barrier(3)
    for group in groups:
        all_reduce(group, async_op=True)
    began = time.monotonic()
    if how == "destroy":
        dist.destroy_process_group()
        assert all(backend.link.is_aborted for backend in nccl_double.backends)
        assert time.monotonic() - began < 3
    sys.exit()


@pytest.mark.parametrize("how", ["destroy", "exit"])
def test_groups_are_aborted_together_under_one_deadline(gpus, how):
    [outcome] = gpus.run(leaves_three_groups, 2, how, ranks=[0], abort_timeout=1)
    assert outcome.exit_code == 0, outcome.output
    assert outcome.output.count("hangless: aborted group") == 3 and "not returned" not in outcome.output


def drops(rank):
    group = dist.new_group()
    warm_up(group)
    if rank == 1:
        time.sleep(LONG)
    all_reduce(group, async_op=True)
    dist.distributed_c10d._unregister_process_group(group.group_name)
    world = dist.distributed_c10d._world
    for table in (
        world.pg_map,
        world.pg_names,
        world.pg_group_ranks,
        world.pg_backend_config,
        world.pg_to_tag,
    ):
        del table[group]
    getattr(world, "pg_flight_recorder_hooks", {}).pop(group, None)
    for groups in world.tags_to_pg.values():
        groups[:] = [other for other in groups if other is not group]
    del group
    error = caught(lambda: (gc.collect(), until(lambda: False)))
    until(lambda: nccl_double.backends[1].link.is_aborted)
    assert not nccl_double.backends[0].ended_by
    return error


def test_a_dropped_group_is_aborted(gpus):
    [outcome] = gpus.run(drops, 2, ranks=[0])
    assert (outcome.exit_code, outcome.error) == (0, None), outcome.output
    assert "dropped the group with 1 call pending" in outcome.output


def destroys_while_a_peer_dies(rank):
    if rank == 0:
        all_reduce()
        async_errors = dist.group.WORLD._factory.cuda.async_errors
        threading.Thread(
            target=lambda: until(lambda: async_errors.leaving) and print("draining", flush=True)
        ).start()
        dist.destroy_process_group()
        return on_gpu([5]).item()
    return time.sleep(LONG)


def test_destroy_returns_when_a_peer_dies_during_it(gpus):
    ranks = gpus.start(destroys_while_a_peer_dies, 2, abort_timeout=LONG)
    until(lambda: "draining" in ranks.output(0))
    ranks.processes[1].kill()
    [outcome] = ranks.wait(LIMIT, [0])
    assert outcome.value == 5, outcome.output
    assert "rank 1 died" in outcome.output


def keeps_a_graph(rank):
    graph = keeps_a_graph.graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(on_gpu([1]))
    if rank == 1:
        time.sleep(LONG)
    all_reduce(async_op=True)


def test_an_abort_that_is_stuck_says_why_and_is_left_behind(gpus):
    [outcome] = gpus.run(keeps_a_graph, 2, ranks=[0], abort_timeout=0.3)
    assert outcome.exit_code == 0
    assert outcome.output.count("NCCL's abort has not returned after 0.3 s") == 1
    assert "delete those graphs first" in outcome.output


def fails_in_a_handler(rank):
    if rank == 1:
        die()
    try:
        raise KeyError
    except KeyError:
        return caught(lambda: all_reduce().tolist())


def test_the_error_keeps_its_type_while_another_is_handled(gpus):
    verdict_of(gpus.run(fails_in_a_handler, 2, ranks=[0]), "died", (1,))


def destroys_one_while_another_fails(rank):
    group = dist.new_group()
    warm_up(group)
    if rank == 1:
        time.sleep(LONG)
    all_reduce(group, async_op=True)
    all_reduce(async_op=True)
    async_errors = dist.group.WORLD._factory.cuda.async_errors
    threading.Thread(
        target=lambda: until(lambda: async_errors.leaving) and hangless.abort(dist.group.WORLD)
    ).start()
    return caught(dist.destroy_process_group, group)


def test_destroying_one_group_does_not_hide_the_failure_of_another(gpus):
    verdict_of(gpus.run(destroys_one_while_another_fails, 2, ranks=[0], abort_timeout=3), "aborted", (0,))


def fails_on_autograds_thread(rank):
    if rank == 1:
        meet_on_cpu()
        die()
    async_errors, results = dist.group.WORLD._factory.cuda.async_errors, SimpleQueue()

    def serve():
        all_reduce(async_op=True)
        until(lambda: sys._current_frames()[threading.main_thread().ident].f_code.co_name[0] == "_")
        dist.all_reduce(torch.zeros(1), async_op=True)  # Lets the peer go on to die.
        until(lambda: async_errors.undelivered)
        results.put(caught(all_reduce))

    def _engine_run_backward():
        return results.get()

    _thread.start_new_thread(serve, ())
    return _engine_run_backward()


def test_an_error_on_autograds_thread_comes_once(gpus):
    [outcome] = gpus.run(fails_on_autograds_thread, 2, ranks=[0])
    assert outcome.error is None, outcome.traceback
    verdict_of([outcome], "died", (1,))


def waits_on_a_healthy_group(rank, is_repeated):
    pair = dist.new_group([0, 1])

    def reduce_in_pair():
        dist.all_reduce(torch.ones(1), group=pair)

    if rank == 2:
        dist.recv(torch.empty(1), 0)
        die()
    if is_repeated:  # Then it waits in the shortcut.
        reduce_in_pair()
    if rank == 0:
        all_reduce(async_op=True)
        threading.Timer(0.2, dist.send, (torch.empty(1), 2)).start()
        error = caught(lambda: (reduce_in_pair(), until(lambda: False)))
    else:
        until(lambda: dist.group.WORLD._group.supervised.verdict)
        time.sleep(1)
        error = reduce_in_pair()
    reduce_in_pair()
    return error


@pytest.mark.parametrize(("hosts", "is_repeated"), [("", False), ("", True), ("abb", False)])
def test_a_wait_on_a_healthy_group_ends_first_and_is_no_reason_to_kill(gpus, hosts, is_repeated):
    outcomes = gpus.run(
        waits_on_a_healthy_group, 3, is_repeated, ranks=[0, 1], abort_timeout=0.3, hosts=hosts
    )
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], gpus.output_so_far()
    verdict_of(outcomes[:1], "died", (2,))


def destroys_again_after_ctrl_c(rank):
    job = dist.group.WORLD._factory.job
    cuda = dist.group.WORLD._group.cuda
    with mock.patch.object(cuda, "_close", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        dist.destroy_process_group()
    was_closed = job.closed
    dist.destroy_process_group()
    return was_closed, job.closed


def test_a_second_destroy_ends_what_ctrl_c_kept_the_first_from_ending(gpus):
    assert gpus.succeed(destroys_again_after_ctrl_c, 2) == [(False, True)] * 2
