"""Generated jobs on CUDA streams: a planted fault must be named, and a healthy job must be left alone."""

import random

import pytest
from stream_simulator import TIMEOUT, Call, Kernel, Launch, Simulator, generate, unbatched

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action
from hangless.diagnosis._post_mortem import post_mortem
from hangless.record._snapshot import Kind
from hangless.record._verdict import Cause

SIZES = [2, 3, 4, 5] * 6 + [8, 13]
ROUNDS = 1  # Raise it to search further.
WORLD = "world/cuda"


def jobs(name, **options):
    for seed, size in enumerate(SIZES * ROUNDS):
        rng = random.Random(f"{name} {seed}")
        yield rng, size, *generate(rng, size, rng.randint(4, 16), **options)


def all_reduce(group=WORLD, line=900):
    return Launch([Call(group, Kind.ALL_REDUCE, line)])


def named(simulator, seconds, in_full=False):
    simulator.run(seconds)
    findings = diagnose(simulator.snapshot(in_full))
    assert all(finding.action is Action.RAISE for finding in findings), findings[-1].verdict.message
    return {(finding.verdict.cause, finding.verdict.culprits) for finding in findings}


def test_slow_kernels_and_hosts_are_no_alarm():
    for rng, _, groups, programs in jobs("healthy", longest_pause=8.0):
        simulator = Simulator(rng, groups, programs)

        def look(simulator=simulator):
            findings = diagnose(simulator.snapshot()) if simulator.rng.random() < 0.3 else []
            assert not findings, findings[0].verdict.message

        while not all(process.fate for process in simulator.processes):
            assert simulator.now < TIMEOUT
            simulator.run(rng.choice((0.5, 1.6)), look)
        assert post_mortem(simulator.snapshot(in_full=True)) is None


def test_work_behind_a_kernel_on_every_rank_never_times_out():
    for rng, _, groups, programs in jobs("all behind kernels"):
        simulator = Simulator(rng, groups, [[Kernel(9 * TIMEOUT), *program] for program in programs])
        assert not any(named(simulator, seconds) for seconds in (0, 2, 2 * TIMEOUT))


@pytest.mark.parametrize(
    ("fault", "cause"), [("hang", Cause.ABSENT), ("kernel", Cause.FROZEN), ("die", Cause.DIED)]
)
def test_the_end_of_every_chain_is_named(fault, cause):
    for rng, size, groups, programs in jobs(fault):
        culprit = rng.randrange(size)
        program = programs[culprit]
        if fault == "kernel":  # Its host runs on, as one that waited for the kernel would be absent.
            program[:] = [step for step in program if step != "item"]
        planted = [Kernel(9 * TIMEOUT)] if fault == "kernel" else [fault]
        program.insert(rng.randint(0, len(program)), *planted)
        simulator = Simulator(rng, groups, [[*program, all_reduce()] for program in programs])
        simulator.run()
        if fault != "die":
            assert not named(simulator, 2.0)
        assert named(simulator, 2.0 if fault == "die" else TIMEOUT) == {(cause, (culprit,))}


@pytest.mark.parametrize("hangs", [False, True])
def test_a_wrong_size_is_named_whether_it_hangs_or_not(hangs):
    for rng, size, groups, programs in jobs(f"mismatch {hangs}"):
        culprit = rng.randrange(size)
        for program in programs:
            program.append(all_reduce())
        calls = [call for step in programs[culprit] if isinstance(step, Launch) for call in step.calls]
        wrong = rng.choice([call for call in calls if call.kind is Kind.ALL_REDUCE])
        wrong.count += 1
        simulator = Simulator(rng, groups, programs, mismatches_hang=hangs)
        simulator.run()
        culprits = (culprit,) if len(groups[wrong.group]) > 2 else ()
        assert named(simulator, 1.6) == named(simulator, 0, in_full=True) == {(Cause.MISMATCH, culprits)}
        message = post_mortem(simulator.snapshot(in_full=True)).message
        assert f"Outputs from CUDA operation {wrong.seq} on" in message
        assert f"job.py:{wrong.line} in main" in message


@pytest.mark.parametrize("hosts_run_on", [True, False])
def test_groups_in_another_order_deadlock(hosts_run_on):
    for rng, size, groups, programs in jobs(f"deadlock {hosts_run_on}"):
        culprit = rng.randrange(size)
        groups["other/cuda"] = groups[WORLD]
        for rank, program in enumerate(programs):
            host_waits = [] if hosts_run_on else ["item"]
            steps = [all_reduce(), *host_waits, all_reduce("other/cuda", 901)]
            program += steps[:: -1 if rank == culprit else 1]
        simulator = Simulator(rng, groups, programs)
        simulator.run()
        if not hosts_run_on:
            simulator.run(1.6)
            assert [finding.action for finding in diagnose(simulator.snapshot())] == [Action.WARN]
        culprits = (culprit,) if size > 2 else ()
        assert named(simulator, 1.1 if hosts_run_on else TIMEOUT) == {(Cause.DEADLOCK, culprits)}


def test_unbatched_receives_before_the_sends_deadlock():
    for rng, size, groups, programs in jobs("receives first"):
        pair = rng.sample(range(size), 2)
        for rank, peer in (pair, pair[::-1]):
            programs[rank] += unbatched(WORLD, 900, peer, [Kind.RECV, Kind.SEND])
        simulator = Simulator(rng, groups, [[*program, all_reduce(line=901)] for program in programs])
        simulator.run()
        assert named(simulator, 1.1) == {(Cause.DEADLOCK, ())}
