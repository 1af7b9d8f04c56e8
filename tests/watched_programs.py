"""What the suite and the soak run under watch: healthy programs that look like faults, and random ones."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
import warnings
from datetime import timedelta

import never_alarms
import torch
import torch.distributed as dist
from jobs import LONG, all_reduce, die
from published import check_only_logged_events_are_left
from random_programs import FULL_EXIT_EVERY, Program
from waiting import until
from watched_jobs import set_timeout

import hangless


def slow_inside_a_grace(rank):
    with hangless.grace(30, "evaluating") if rank == 1 else contextlib.nullcontext():
        time.sleep(2.5 * (rank == 1))
    all_reduce()


def whole_job_suspended(rank):
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        time.sleep(0.8)
        never_alarms.pause(pids, 3)
    all_reduce()


def forked_child_ends(rank):
    work = all_reduce(async_op=True)
    child = os.fork()
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    work.wait()
    never_alarms.slow_rank(rank)


def leaves_unseen_while_another_is_slow(rank):
    """Rank 1 has done its part in the gather, but no record says so."""
    if rank == 2:
        time.sleep(2)
    dist.gather(torch.ones(1), [torch.ones(1) for _ in range(dist.get_world_size())] if rank == 0 else None)
    if rank == 1:
        os._exit(0)


def refused_call_on_one_rank(rank):
    """From torch 2.16 the recorder counts that call, so this rank's later ones have other numbers."""
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.broadcast(torch.ones(1), 99)
    dist.barrier()
    time.sleep(2.5 * (rank == 1))
    works = [all_reduce(async_op=True), dist.broadcast(torch.ones(2), 0, async_op=True)]
    assert all(work.wait() for work in works)


def failed_call_on_all_ranks(rank):
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
    for _ in range(35):  # It keeps moving, or the job would count as idle.
        sum(range(10**6))
        time.sleep(0.1)


def groups_come_and_go(rank):
    for _ in range(10):
        group = dist.new_group()
        all_reduce(group)
        dist.destroy_process_group(group)
    never_alarms.slow_rank(rank)


def monitored_barriers(rank):
    for _ in range(2):
        time.sleep(0.7 * (rank == 1))
        dist.monitored_barrier()
        all_reduce()


def messages_in_a_ring(rank):
    size = dist.get_world_size()
    for step in range(20):
        time.sleep(0.8 * (step == 10 and rank == 1))
        sent = dist.isend(torch.ones(1), (rank + 1) % size, tag=step)
        dist.recv(torch.ones(1), (rank - 1) % size, tag=step)
        sent.wait()
        all_reduce()


def _waits_in_a_group_made_by_hand(rank, wait_for_rank_2):
    """Rank 0 is not blocked in its one pending call on record, so it is in no cycle with rank 1."""
    pair = dist.new_group([0, 1])
    if rank > 2 or dist.get_world_size() < 3:
        return None
    if rank == 1:
        dist.recv(torch.ones(1), 0)
        return all_reduce(pair)
    store = dist.PrefixStore("by hand", dist.distributed_c10d._get_default_store())
    by_hand = dist.ProcessGroupGloo(store, rank // 2, 2)
    if rank == 2:
        time.sleep(2.5)
        return wait_for_rank_2(by_hand).wait()
    work = all_reduce(pair, async_op=True)
    wait_for_rank_2(by_hand).wait()
    dist.send(torch.ones(1), 1)
    return work.wait()


def message_in_a_group_made_by_hand(rank):
    _waits_in_a_group_made_by_hand(
        rank, lambda group: group.send([torch.ones(1)], 0, 0) if rank else group.recv([torch.ones(1)], 1, 0)
    )
    dist.barrier()


def collective_in_a_group_made_by_hand(rank):
    _waits_in_a_group_made_by_hand(rank, lambda group: group.allreduce([torch.ones(1)]))
    dist.barrier()


def timeout_in_a_group_made_by_hand(rank):
    """The error is no watched call's, although one was the last that the recorder has."""
    store = dist.PrefixStore("by hand", dist.distributed_c10d._get_default_store())
    by_hand = dist.ProcessGroupGloo(store, rank, dist.get_world_size())
    all_reduce()
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            by_hand.recv([torch.ones(1)], 1, 0).wait(timedelta(seconds=0.1))
    all_reduce()


# These three need what only our backend has: a timeout that a grace or a suspension puts off, and an error
# for a forked child. Each has a counterpart above.
_NOT_ON_STOCK_GLOO = {
    never_alarms.grace_outlasts_the_timeout,
    never_alarms.whole_job_suspended,
    never_alarms.forked_child_calls_a_collective,
}
HEALTHY = [
    *(program for program in never_alarms.PROGRAMS if program not in _NOT_ON_STOCK_GLOO),
    slow_inside_a_grace,
    whole_job_suspended,
    forked_child_ends,
    leaves_unseen_while_another_is_slow,
    refused_call_on_one_rank,
    failed_call_on_all_ranks,
    groups_come_and_go,
    monitored_barriers,
    messages_in_a_ring,
    message_in_a_group_made_by_hand,
    collective_in_a_group_made_by_hand,
    timeout_in_a_group_made_by_hand,
]
# With this, the warning would come if the grace, the suspension or the failed call counted as a wait.
_SHORT_WARN_AFTER = {slow_inside_a_grace, whole_job_suspended, failed_call_on_all_ranks}

# A wait in a group that is not watched may be taken for one in a cycle, which is logged as possible.
_MAY_LOG = {*never_alarms.MAY_LOG, message_in_a_group_made_by_hand, collective_in_a_group_made_by_hand}


def check_healthy(watched, program, size, *, is_overloaded=False):
    settings = {"warn_after": 2} if program in _SHORT_WARN_AFTER and not is_overloaded else {}
    full_exit = program in never_alarms.NEED_THE_FULL_EXIT
    watched.succeed(program, size, may_log=program in _MAY_LOG, full_exit=full_exit, **settings)
    check_only_logged_events_are_left(watched.folder, watched.jobs.output())


def _random_call(shared, rank, groups, may_send):
    """Starts a call that stock Gloo serves. Returns its handle, or None."""
    members, group = shared.choice(groups)
    kind = shared.choice(["all_reduce", "broadcast", "all_gather", "reduce", "barrier", "all_to_all", "send"])
    count, root, is_async = (
        shared.choice([1, 60, 3000, 120_000]),
        shared.choice(members),
        shared.random() < 0.5,
    )
    other = shared.choice([member for member in members if member != root])
    if rank not in members:
        return None
    tensor = torch.ones(count)
    how = {"group": group, "async_op": is_async}
    if kind == "send":
        if may_send and rank in (root, other):
            dist.send(tensor, other, group) if rank == root else dist.recv(tensor, root, group)
        return None
    if kind in ("broadcast", "reduce"):
        return getattr(dist, kind)(tensor, root, **how)
    if kind == "all_gather":
        return dist.all_gather([torch.empty(count) for _ in members], tensor, **how)
    if kind == "all_to_all":
        return dist.all_to_all_single(torch.empty(count * len(members)), tensor.repeat(len(members)), **how)
    return dist.barrier(**how) if kind == "barrier" else dist.all_reduce(tensor, **how)


def _random_calls(shared, rank, groups, steps, may_send=True):
    works = [_random_call(shared, rank, groups, may_send) for _ in range(steps)]
    for work in filter(None, works):
        work.wait()


def _plant(program, rank, groups, spare):
    fault, is_culprit = program.fault, rank == program.culprit
    if fault.endswith("in a transfer"):
        if is_culprit:
            strike = die if fault.startswith("died") else hangless.abort
            threading.Timer(random.Random(program.seed).uniform(0, 0.03), strike).start()
        while True:
            dist.all_reduce(torch.ones(2**21))
    elif fault == "mismatch":
        dist.all_reduce(torch.ones(400 + 100 * is_culprit))
    elif fault == "deadlock":
        all_reduce(spare if is_culprit else None)
    elif fault in ("absent", "frozen"):
        for members, group in groups:  # The others may come to wait in any of them.
            if rank in members:
                set_timeout(3, group)
        if is_culprit:
            os.kill(os.getpid(), signal.SIGSTOP) if fault == "frozen" else time.sleep(LONG)
    elif is_culprit and fault == "raised":
        raise KeyError(program.seed)
    elif is_culprit:
        {"died": die, "exited": lambda: os._exit(0), "aborted": hangless.abort}[fault]()


def _random_rank(rank, program):
    warnings.filterwarnings("ignore", ".*deprecated")
    shared, everyone = random.Random(f"program {program.seed}"), list(range(program.size))
    subsets = [sorted(shared.sample(everyone, shared.randint(2, program.size))) for _ in range(2)]
    timeout = timedelta(seconds=LONG)
    groups = [(everyone, None), *((members, dist.new_group(members, timeout)) for members in subsets)]
    side_group, spare = dist.new_group(), dist.new_group()
    dist.barrier()
    side_calls = random.Random(shared.random()), rank, [(everyone, side_group)], shared.choice([0, 4])
    side = threading.Thread(target=_random_calls, args=side_calls, daemon=True)
    side.start()
    _random_calls(shared, rank, groups, program.fault_at)
    if program.fault in ("deadlock", "absent", "frozen"):
        side.join()
    if program.fault:
        _plant(program, rank, groups, spare)
    may_send = program.fault not in ("absent", "frozen")  # A message keeps the group's first, long timeout.
    _random_calls(shared, rank, groups, program.steps - program.fault_at, may_send)
    dist.barrier()
    side.join()


def check_random(watched, seed, hosts):
    program = Program.of(seed)
    places = "".join(itertools.islice(itertools.cycle(hosts), seed % 3, seed % 3 + program.size))
    settings = {"hosts": places, "full_exit": seed % FULL_EXIT_EVERY == 0}
    print(program, places)
    if program.fault:
        with watched.start(_random_rank, program.size, program, **settings):
            watched.verdict(*program.verdict)
        until(lambda: not watched.jobs.monitors())
    else:
        watched.succeed(_random_rank, program.size, program, **settings)
