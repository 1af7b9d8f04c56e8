"""Seeded programs of mixed calls, subgroups, asynchronous work and threads, with one fault or none."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
import warnings
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from c10d.calls.local_reference import SIGNED
from c10d.calls.seeded_calls import CALLS, Case
from jobs import LIMIT, LONG, all_reduce, die, until

import hangless

FAULTS = {
    None: 4,
    "died": 2,
    "died in a transfer": 3,
    "exited": 2,
    "raised": 2,
    "aborted": 2,
    "aborted in a transfer": 2,
    "mismatch": 2,
    "deadlock": 1,
    "absent": 0.5,
    "frozen": 0.5,
}
TIMEOUT = timedelta(seconds=2)
# One seed in this many has ranks that go through the whole exit, to show a hang or a crash there.
FULL_EXIT_EVERY = 8


class Program(NamedTuple):
    seed: int
    size: int
    steps: int
    fault: str | None
    culprit: int
    fault_at: int

    @classmethod
    def of(cls, seed):
        shared = random.Random(seed)
        size, steps = shared.randint(2, 4), shared.randint(1, 12)
        [fault] = shared.choices(list(FAULTS), list(FAULTS.values()))
        return cls(seed, size, steps, fault, shared.randrange(size), shared.randrange(steps))

    @property
    def verdict(self):
        has_no_minority = self.fault in ("mismatch", "deadlock") and self.size == 2
        return self.fault.split()[0], () if has_no_minority else (self.culprit,)


def _step(shared, rank, groups):
    """Integers, since floats between hosts are not added in the reference's order."""
    (members, group), call = shared.choice(groups), shared.choice(CALLS)
    seed, count, dtype = shared.getrandbits(32), shared.choice([1, 60, 3000, 120_000]), shared.choice(SIGNED)
    return (
        Case(seed, count, dtype, strided=seed % 3 == 0, group=group).start(call) if rank in members else None
    )


def _is_over(work):
    if hasattr(work, "works"):  # A coalescing manager.
        return all(map(_is_over, work.works))
    return work.is_completed() if isinstance(work, dist.Work) else work.done()


def _run_steps(shared, rank, groups, steps, before=lambda step: None):
    cases = []
    try:
        for step in range(steps):
            before(step)
            cases.append(_step(shared, rank, groups))
        for case in filter(None, cases):
            case.verify()
    except hangless.CollectiveError:
        for case in filter(None, cases):  # What did finish must be right all the same.
            if all(map(_is_over, case.works)):
                with contextlib.suppress(hangless.CollectiveError):
                    case.verify()
        raise


def _strike_in_a_transfer(program, rank, strike):
    tensor = torch.ones(2**21, dtype=torch.int32)
    if rank == program.culprit:
        threading.Timer(random.Random(program.seed).uniform(0, 0.03), strike).start()
    while True:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        assert tensor.eq(1).all()


def _plant(program, rank, spare, side):
    fault, is_culprit = program.fault, rank == program.culprit
    if fault.endswith("in a transfer"):
        _strike_in_a_transfer(program, rank, die if fault.startswith("died") else hangless.abort)
    elif fault == "mismatch":
        dist.all_reduce(torch.ones(4 + is_culprit))
    elif fault == "deadlock":
        side.join()
        all_reduce(spare if is_culprit else None)
    elif fault in ("absent", "frozen"):
        side.join()
        dist.barrier()
        dist.group.WORLD.set_timeout(TIMEOUT)
        if is_culprit:
            os.kill(os.getpid(), signal.SIGSTOP) if fault == "frozen" else time.sleep(LONG)
        dist.barrier()
    elif is_culprit and fault == "raised":
        raise KeyError(program.seed)
    elif is_culprit:
        {"died": die, "exited": lambda: os._exit(0), "aborted": hangless.abort}[fault]()


def _rank(rank, program):
    """Returns the cause and culprits of each error that this rank got."""
    warnings.filterwarnings("ignore", ".*deprecated")
    shared, everyone = random.Random(f"program {program.seed}"), list(range(program.size))
    subsets = [sorted(shared.sample(everyone, shared.randint(2, program.size))) for _ in range(2)]
    groups = [(everyone, None), *((members, dist.new_group(members)) for members in subsets)]
    side_group, spare, errors = dist.new_group(), dist.new_group(), []
    dist.barrier()

    def note_errors(run, *args):
        try:
            run(*args)
        except hangless.CollectiveError as error:
            errors.append((error.verdict.cause, error.verdict.culprits, str(error)))

    side_steps = (
        _run_steps,
        random.Random(shared.random()),
        rank,
        [(everyone, side_group)],
        shared.choice([0, 4]),
    )
    side = threading.Thread(target=note_errors, args=side_steps, daemon=True)
    side.start()

    def main():
        def before(step):
            if program.fault and step == program.fault_at:
                _plant(program, rank, spare, side)

        _run_steps(shared, rank, groups, program.steps, before)
        dist.barrier()

    note_errors(main)
    side.join()
    return errors


def check(jobs, seed, hosts):
    program = Program.of(seed)
    is_lost = program.fault in ("died", "died in a transfer", "exited", "raised", "absent", "frozen")
    others = [rank for rank in range(program.size) if not (is_lost and rank == program.culprit)]
    places = "".join(itertools.islice(itertools.cycle(hosts), seed % 3, seed % 3 + program.size))
    full_exit = seed % FULL_EXIT_EVERY == 0
    with jobs.start(_rank, program.size, program, hosts=places, full_exit=full_exit) as ranks:
        outcomes = ranks.wait(2 * LIMIT, others)
        about = f"{program} on {places!r}:\n" + "".join(ranks.output(rank) for rank in range(program.size))
        assert [outcome.exit_code for outcome in outcomes] == [0] * len(others), about
        if program.fault:
            for outcome in outcomes:
                assert {error[:2] for error in outcome.value} == {program.verdict}, about
        else:
            assert jobs.output() == "", about
            assert [outcome.value for outcome in outcomes] == [[]] * program.size, about
            assert not list(jobs.folder.iterdir()), about
    until(lambda: not jobs.monitors())
