"""Generated jobs: a planted fault must be named, and a healthy job must be left alone."""

import random

import pytest
from job_simulator import COLLECTIVES, TIMEOUT, UNREACHABLE_AFTER, Call, Simulator, generate

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action
from hangless.diagnosis._post_mortem import post_mortem
from hangless.record._snapshot import Kind
from hangless.record._verdict import Cause

SIZES = [2, 3, 4, 5] * 6 + [8, 8, 13, 16, 33, 64]
ROUNDS = 1  # Raise it to search further.
CAUSES = {
    "die": Cause.DIED,
    "exit": Cause.EXITED,
    "raise": Cause.RAISED,
    "sleep": Cause.ABSENT,
    "stop": Cause.FROZEN,
    "abort": Cause.ABORTED,
}


def jobs(name):
    for seed, size in enumerate(SIZES * ROUNDS):
        rng = random.Random(f"{name} {seed}")
        yield rng, size, *generate(rng, size, rng.randint(4, 12 if size > 8 else 30))


def end_with_barrier(programs):
    """So that every rank is needed to the end."""
    for program in programs:
        program.append(Call("world", Kind.BARRIER, 999))


def play(simulator, pauses):
    """Act as the monitor, also while ranks still run; return every verdict that was raised."""
    verdicts = []

    def poll():
        failures = [f for f in diagnose(simulator.snapshot()) if f.action is Action.RAISE]
        assert len({key for f in failures for key in f.groups}) == sum(len(f.groups) for f in failures)
        for finding in failures:
            verdicts.append(finding.verdict)
            simulator.deliver(finding)
        return failures

    simulator.run(lambda _: simulator.rng.random() < 0.1 / len(simulator.processes) and poll())
    for pause in pauses:
        simulator.sleep(pause)
        while poll():
            simulator.sleep(0.1)
    return verdicts


def assert_all_told(simulator, verdicts, cause, culprits, spared=()):
    assert {(verdict.cause, verdict.culprits) for verdict in verdicts} == {(cause, culprits)}, verdicts
    assert all(process.fate == "failed" for process in simulator.processes if process.rank not in spared)


def test_a_healthy_job_is_silent_however_its_ranks_are_read():
    for rng, size, groups, programs in jobs("healthy"):
        simulator = Simulator(rng, groups, programs)
        history = [[simulator.read(process)] for process in simulator.processes]
        simulator.run(lambda p, history=history, read=simulator.read: history[p.rank].append(read(p)))
        assert all(process.fate == "exit" and not process.pending for process in simulator.processes)
        assert post_mortem(simulator.snapshot()) is None
        for _ in range(400 // size):
            # Each rank at a moment of its own: mostly close together, sometimes far apart.
            moment = rng.random()
            spread = rng.choice((0.0, 0.05, 0.2, 1.0))
            picks = [min(0.999, max(0.0, moment + rng.uniform(-spread, spread))) for _ in history]
            ranks = [past[int(pick * len(past))] for past, pick in zip(history, picks, strict=True)]
            assert diagnose(simulator.snapshot(ranks)) == []


@pytest.mark.parametrize("has_connections", [False, True])
@pytest.mark.parametrize("fault", CAUSES)
def test_a_rank_that_fails_is_named_to_all(fault, has_connections):
    for rng, size, groups, programs in jobs(fault):
        culprit = rng.randrange(size)
        programs[culprit].insert(rng.randint(0, len(programs[culprit])), fault)
        end_with_barrier(programs)
        simulator = Simulator(rng, groups, programs)
        simulator.has_connections = has_connections
        verdicts = play(simulator, [0.1, 2.0])
        if fault in ("sleep", "stop"):
            assert verdicts == []
            verdict = post_mortem(simulator.snapshot())
            assert (verdict.cause, verdict.culprits) == (CAUSES[fault], (culprit,))
            verdicts = play(simulator, [TIMEOUT])
        assert_all_told(simulator, verdicts, CAUSES[fault], (culprit,), spared=[culprit])


def test_a_wrong_collective_is_named_to_all():
    for rng, _, groups, programs in jobs("mismatch"):
        end_with_barrier(programs)
        culprit = rng.randrange(len(programs))
        call = rng.choice([s for s in programs[culprit] if isinstance(s, Call) and s.kind in COLLECTIVES])
        if call.kind is Kind.ALL_REDUCE:
            call.count += 1
        else:
            call.kind = Kind.ALL_REDUCE
            call.peer = None
        simulator = Simulator(rng, groups, programs)
        verdicts = play(simulator, [0.1, 2.0])
        assert_all_told(
            simulator, verdicts, Cause.MISMATCH, (culprit,) if len(groups[call.group]) > 2 else ()
        )


@pytest.mark.parametrize("shape", ["groups in another order", "receive before a collective", "ring of sends"])
def test_a_deadlock_is_proven_long_before_the_timeout(shape):
    for rng, size, groups, programs in jobs(shape):
        culprit, other = rng.sample(range(size), 2)
        groups["pair"] = tuple(sorted((culprit, other)))
        for rank, program in enumerate(programs):
            everyone = Call("world", Kind.ALL_REDUCE, 500)
            if shape == "ring of sends":
                program.append(Call("world", Kind.SEND, 501, (rank + 1) % size, tag=7))
                program.append(Call("world", Kind.RECV, 502, (rank - 1) % size, tag=7))
            elif rank not in (culprit, other):
                program.append(everyone)
            elif shape == "groups in another order":
                program += [everyone, Call("pair", Kind.BARRIER, 501)][:: -1 if rank == culprit else 1]
            elif rank == culprit:
                program += [Call("world", Kind.RECV, 501, other, tag=7), everyone]
            else:
                program += [everyone, Call("world", Kind.SEND, 502, culprit, tag=7)]
        simulator = Simulator(rng, groups, programs)
        culprits = () if shape == "ring of sends" or size == 2 else (culprit,)
        assert_all_told(simulator, play(simulator, [0.4]), Cause.DEADLOCK, culprits)


def other_hosts(rng, size):
    return tuple(sorted(rng.sample(range(size), rng.randint(1, size - 1))))


def at_some_step(simulator, steps, event):
    left = [simulator.rng.randint(1, steps)]

    def count(_):
        left[0] -= 1
        if not left[0]:
            event()

    return count


@pytest.mark.parametrize("ever_heard", [True, False])
def test_a_job_whose_data_flows_survives_the_silence_of_its_monitors(ever_heard):
    for rng, size, groups, programs in jobs(f"silent monitors {ever_heard}"):
        simulator = Simulator(rng, groups, programs)
        hidden = other_hosts(rng, size)

        def lose_contact(simulator=simulator, hidden=hidden):
            simulator.silence(hidden, ever_heard=ever_heard)
            for rank in hidden if ever_heard else ():
                simulator.processes[rank].silent_since -= 10 * UNREACHABLE_AFTER

        count = at_some_step(simulator, 5 * size, lose_contact)

        def look(process, simulator=simulator, count=count, size=size):
            count(process)
            assert simulator.rng.random() > 2 / size or diagnose(simulator.snapshot()) == []

        simulator.run(look)
        assert all(process.fate == "exit" for process in simulator.processes)


def test_lost_hosts_are_named_together_and_no_sooner_than_their_limit():
    for rng, size, groups, programs in jobs("lost hosts"):
        lost = other_hosts(rng, size)
        for rank in lost:
            programs[rank].insert(rng.randint(0, len(programs[rank])), "stop")
        end_with_barrier(programs)
        simulator = Simulator(rng, groups, programs)
        simulator.run(at_some_step(simulator, size, lambda s=simulator, lost=lost: s.silence(lost)))
        assert play(simulator, [0.1, UNREACHABLE_AFTER / 2]) == []
        verdicts = play(simulator, [UNREACHABLE_AFTER / 2])
        pending = [call for process in simulator.processes for call in process.pending]
        if any(call.kind is Kind.RECV and call.peer is None for call in pending):
            verdicts += play(simulator, [TIMEOUT])  # A rank that can be seen might have sent.
        assert_all_told(simulator, verdicts, Cause.UNREACHABLE, lost, spared=lost)


@pytest.mark.parametrize("fault", [*CAUSES, "mismatch"])
def test_behind_a_firewall_no_innocent_is_blamed(fault):
    for rng, size, groups, programs in jobs(f"firewall {fault}"):
        culprit = rng.randrange(size)
        hidden = other_hosts(rng, size)
        if fault == "mismatch":
            programs[culprit].append(Call("world", Kind.ALL_REDUCE, 998))
        else:
            programs[culprit].insert(rng.randint(0, len(programs[culprit])), fault)
        end_with_barrier(programs)
        simulator = Simulator(rng, groups, programs)
        simulator.has_connections = True
        simulator.silence(hidden, ever_heard=False)
        verdicts = play(simulator, [0.1, 2.0, TIMEOUT, TIMEOUT])
        named = (CAUSES.get(fault, Cause.MISMATCH), (culprit,))
        plain = {(Cause.TRANSPORT, ()), (Cause.MISMATCH, ())}
        assert {(verdict.cause, verdict.culprits) for verdict in verdicts} <= {named, *plain}, verdicts
        assert all(p.fate == "failed" for p in simulator.processes if p.rank not in (culprit, *hidden))
