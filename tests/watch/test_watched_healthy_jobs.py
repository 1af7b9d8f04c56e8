"""Watch mode gives a healthy job no verdict, and changes nothing in it."""

import ctypes
import gc
import os
import socket
import threading
import time
import warnings
import weakref
from datetime import timedelta
from unittest import mock

import never_alarms
import pytest
import torch
import torch.distributed as dist
import watched_programs
from jobs import LIMIT, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from two_jobs import join_home, join_side_group

import hangless
from hangless.cli.demo._faults import fill_recorder
from hangless.rank._job import running_jobs
from hangless.watch._group import sampler
from hangless.watch._readings import Readings


@pytest.mark.parametrize("program", watched_programs.HEALTHY)
@pytest.mark.uses_dynamo
def test_no_alarm(watched, program):
    watched_programs.check_healthy(watched, program, 3)


@pytest.mark.integration
@pytest.mark.parametrize(
    "program",
    [
        watched_programs.refused_call_on_one_rank,
        watched_programs.failed_call_on_all_ranks,
        watched_programs.messages_in_a_ring,
        watched_programs.collective_in_a_group_made_by_hand,
    ],
)
@pytest.mark.parametrize("hosts", ["aab"])
def test_no_alarm_on_two_hosts_and_any_recorder(watched, hosts, program):
    watched_programs.check_healthy(watched, program, 3)


def test_eight_ranks_share_the_cores(watched):
    watched_programs.check_healthy(watched, never_alarms.asynchronous_in_different_orders, 8)


@pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
@pytest.mark.parametrize("seed", [*range(8), 45, 381])  # In the last two, a handle hides which call failed.
def test_a_random_program(watched, seed, hosts):
    watched_programs.check_random(watched, seed, hosts)


def every_form_of_call(rank):
    """The ranks' records differ wherever they rightly may, and are compared when the job ends."""
    warnings.filterwarnings("ignore", ".*deprecated")
    one, many = torch.ones(2), [torch.ones(2) for _ in range(3)]
    dist.broadcast(torch.zeros(8, dtype=torch.uint8) if rank else one, 0)
    dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(6))
    dist.all_reduce(torch.eye(3)[: rank + 1].sum(0).to_sparse())
    dist.all_reduce_coalesced([one, torch.ones(5)])
    dist.all_gather(many, one) if rank else dist.all_gather_into_tensor(torch.ones(6), one)
    dist.reduce_scatter(one, many)
    dist.reduce_scatter_tensor(one, torch.ones(6))
    dist.gather(one, many if rank == 1 else None, 1)
    dist.scatter(one, many if rank == 2 else None, 2)
    dist.all_to_all_single(torch.ones(6), torch.ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)
    dist.all_gather_object([None] * 3, "x" * rank)
    ring = [dist.P2POp(dist.isend, one, (rank + 1) % 3), dist.P2POp(dist.irecv, many[0], (rank - 1) % 3)]
    assert all(work.wait() for work in dist.batch_isend_irecv(ring))
    dist.group.WORLD.send(tensors=[one], dstRank=1, tag=7).wait() if rank == 0 else None
    dist.group.WORLD.recv([one], srcRank=0, tag=7).wait() if rank == 1 else None
    never_alarms.slow_rank(rank)


@pytest.mark.integration
def test_calls_that_may_differ_are_no_mismatch(watched):
    watched.succeed(every_form_of_call, 3)


def trains(rank, style):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    if style == "fsdp":
        model = fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    for step in range(6):
        time.sleep(0.8 * (step == 3 and rank == 1))  # So that the recorder is read in the middle of a step.
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().sum().backward()
        optimizer.step()
    weights = [getattr(each, "to_local", each.detach)() for each in model.parameters()]
    backend = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__
    dist.barrier()
    return [each.tolist() for each in weights], backend, len(running_jobs())


@pytest.mark.uses_dynamo
@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_training_gives_the_same_bits_as_unwatched(watched, style):
    with_watch = watched.succeed(trains, 3, style)
    without = watched.succeed(trains, 3, style, watch=0)
    assert [value[:2] for value in with_watch] == [value[:2] for value in without]
    assert (with_watch[0][1:], without[0][1:]) == (("ProcessGroupGloo", 1), ("ProcessGroupGloo", 0))


def compiled(rank):
    @torch.compile(backend="eager")
    def step(tensor):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)
        return tensor + 1

    return step(torch.ones(1)).item()


@pytest.mark.uses_dynamo
def test_the_wrappers_do_not_disturb_the_compiler(watched):
    assert watched.succeed(compiled, 2, may_log=True) == [5.0, 5.0]
    assert "hangless" not in watched.jobs.output()


def begins_again(rank, world_size, init_method, port, is_aborted):
    """The recorder keeps the entries of the earlier groups, which had the same names."""
    for run in range(3):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
        group = dist.new_group([0, 1] if run % 2 else [1, 2])
        for _ in range(5 - run):
            dist.barrier() if run % 2 else all_reduce()
        if group is not dist.GroupMember.NON_GROUP_MEMBER:
            all_reduce(group)
        del group
        never_alarms.slow_rank(rank)
        dist.distributed_c10d._abort_process_group() if is_aborted else dist.destroy_process_group()
        assert not running_jobs()
        if rank == 0:
            socket.create_server(("127.0.0.1", port)).close()  # The store's server has ended.
        files = dist.FileStore(f"{init_method.removeprefix('file://')}-{run}", world_size)
        files.set(str(rank), "")
        files.wait([str(other) for other in range(world_size)])


@pytest.mark.integration
@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_default_group_can_be_made_again_on_the_same_port(watched, is_aborted):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    outcomes = watched.start(begins_again, 3, port, is_aborted, init=False).wait(LIMIT)
    output = watched.jobs.output()
    assert [outcome.exit_code for outcome in outcomes] == [0] * 3, output
    assert "hangless" not in output and not watched.reports()


def keeps_nothing_alive(rank):
    gc.disable()
    tensors = [torch.ones(4) for _ in range(3)]
    time.sleep(0.8 * rank)
    dist.all_reduce(tensors[0])
    dist.send(tensors[1], 1) if rank == 0 else dist.recv(tensors[1], 0)
    time.sleep(0.8 * rank)
    dist.all_reduce(tensors[2], async_op=True).wait()
    group = dist.new_group()
    all_reduce(group)
    references = [weakref.ref(each) for each in (*tensors, group)]
    dist.destroy_process_group(group)
    del tensors, group
    dist.barrier()
    deadline = time.monotonic() + 5
    while any(each() is not None for each in references) and time.monotonic() < deadline:
        time.sleep(0.01)  # Gloo's threads drop a call a moment after it has returned.
    return [each() is None for each in references]


def test_no_tensor_or_group_is_kept_alive(watched):
    assert watched.succeed(keeps_nothing_alive, 2) == [[True] * 4] * 2


class InheritsWait(dist.Work):
    pass


class CallsItsBase(dist.ProcessGroup):
    aborts = 0

    def abort(self):
        self.aborts += 1
        super().abort()


def uses_subclasses(rank):
    with pytest.raises(RuntimeError, match="timed out"):
        InheritsWait().wait(timedelta(milliseconds=10))
    group = CallsItsBase(0, 1)
    with pytest.raises(RuntimeError, match="No backend type"):
        group.send([torch.ones(1)], 0, 0)
    group.shutdown()
    group.abort()
    return group.aborts


@pytest.mark.integration
def test_subclasses_in_python_reach_torchs_own_methods(watched):
    assert watched.succeed(uses_subclasses, 1) == [1]


def names_its_peer_by_a_tensor(rank):
    for _ in range(3):
        peer = torch.tensor(1 - rank)
        group = dist.group.WORLD
        (group.recv if rank else group.send)([torch.ones(1)], peer, 0).wait()
    peer = weakref.ref(peer)
    return peer() is None


def test_a_peer_that_is_given_as_a_tensor_is_not_kept(watched):
    assert watched.succeed(names_its_peer_by_a_tensor, 2) == [True, True]


def counts_rounds_of_destroying(rank):
    for _ in range(40):
        all_reduce(dist.new_group())
    waits = []
    sample = sampler().sample

    def counted(request, timeout=1.0):
        waits.append(timeout > 0 and threading.current_thread() is threading.main_thread())
        sample(request, timeout)

    sampler().sample = counted
    dist.destroy_process_group()
    return sum(waits)


def test_destroying_many_groups_waits_for_one_sample(watched):
    assert watched.succeed(counts_rounds_of_destroying, 1) == [1]


def has_a_straggler_in_every_step(rank):
    """Returns how many of the waits were read. The recorder is full, so a reading costs what it ever does."""
    fill_recorder(dist.group.WORLD, 2000)
    mock.patch("hangless.watch._reading_budget._FREE_READINGS", 1).start()
    with mock.patch.object(Readings, "read", autospec=True, side_effect=Readings.read) as read:
        for _ in range(8):
            time.sleep(1.2 * rank)
            all_reduce()
    return read.call_count


def test_the_usual_wait_for_a_straggler_is_not_read_again_and_again(watched):
    assert max(watched.succeed(has_a_straggler_in_every_step, 2)) <= 5


def destroys_a_stock_group_and_then_ours(rank):
    group = dist.new_group(backend="gloo")
    all_reduce(group)
    dist.destroy_process_group(group)
    dist.destroy_process_group()
    return len(running_jobs())


def test_a_watched_subgroup_does_not_keep_the_job_open(jobs):
    assert [o.value for o in jobs.run(destroys_a_stock_group_and_then_ours, 2, watch=1)] == [0, 0]


def sets_options_of_the_rank(rank):
    options = hangless.Options(heartbeat_timeout=999, buffer_size=2000, warn_after=50)
    for _ in range(2):
        all_reduce(dist.new_group(backend="hangless", pg_options=options))


def test_options_of_the_rank_that_come_too_late_get_a_warning(watched):
    watched.succeed(sets_options_of_the_rank, 1, may_log=True)
    (warning,) = watched.jobs.output().splitlines()
    assert "this group's heartbeat_timeout cannot take effect" in warning
    assert "Set HANGLESS_HEARTBEAT_TIMEOUT instead" in warning


def only_some_are_watched(rank, world_size, init_method):
    os.environ["HANGLESS_WATCH"] = str(int(rank != 2))
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    all_reduce(dist.new_group())
    time.sleep(2.5 * (rank == 1))
    all_reduce()
    dist.destroy_process_group()


def test_a_rank_that_is_not_watched_holds_nobody_up_and_is_never_blamed(watched):
    watched.succeed(only_some_are_watched, 3, init=False, may_log=True, warn_after=1.5)
    assert "slow wait: rank 1 has not yet come" in watched.jobs.output()


def waits_through_a_side_group(process, _, init_method):
    join_home(process, init_method, "gloo")
    side = join_side_group(process, init_method, "gloo")
    time.sleep(2.5 * (process == 1))
    total = torch.ones(1)
    for group in filter(None, [dist.group.WORLD, side, dist.group.WORLD]):
        dist.all_reduce(total, group=group)
    watched_jobs = len(running_jobs())
    dist.destroy_process_group()
    return total.item(), watched_jobs


@pytest.mark.parametrize("hosts", ["", "abbc"], ids=["one host", "three hosts"])
def test_a_group_that_spans_two_jobs_raises_no_alarm(watched, hosts):
    values = watched.succeed(waits_through_a_side_group, 4, init=False, may_log=True)
    assert "hangless" not in watched.jobs.output()  # Torch 2.16 remarks on a process that has two ranks.
    assert values == [(8.0, 2), (8.0, 1), (12.0, 2), (12.0, 2)]


def has_a_name_that_is_not_text(rank):
    set_name = 15
    ctypes.CDLL(None).prctl(set_name, "训练任务训练任务".encode()[:14])
    never_alarms.slow_rank(rank)


def test_a_thread_name_that_torch_cannot_dump_costs_one_warning(watched):
    watched.succeed(has_a_name_that_is_not_text, 2, may_log=True)
    assert watched.jobs.output().count("hangless: watch mode cannot see all calls") == 1
