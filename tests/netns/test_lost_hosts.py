"""Links that are cut, hosts that vanish, and outages that heal. No two hosts have the same clock."""

import time

import pytest
import torch
import torch.distributed as dist
from jobs import until, verdict_of
from spread_jobs import UNREACHABLE_AFTER, SpreadJob, reduce_until_told

import hangless

OUTAGE = 1.0


def test_each_side_of_a_cut_link_names_the_other(network, jobs):
    first, second = network.build(2)
    job = SpreadJob(jobs, [first, first, second, second]).await_contact()
    network.cut(second)
    began = time.monotonic()
    assert "on node1" in verdict_of(job.outcomes([0, 1]), "unreachable", (2, 3))
    assert "on node0" in verdict_of(job.outcomes([2, 3]), "unreachable", (0, 1))
    assert time.monotonic() - began > UNREACHABLE_AFTER / 2
    until(lambda: not jobs.monitors())


def test_an_outage_that_heals_raises_no_alarm(network, jobs):
    first, second = network.build(2)
    job = SpreadJob(jobs, [first, first, second], unreachable_after=4).await_contact()
    network.cut(second)
    time.sleep(OUTAGE)
    network.heal(second)
    assert [(outcome.value, outcome.exit_code) for outcome in job.finish()] == [(None, 0)] * 3
    until(lambda: not jobs.monitors())
    assert job.said() == []
    assert not list(jobs.folder.glob("*/*"))


def test_a_death_on_another_host_is_named_whatever_the_clocks_say(network, jobs):
    first, second, third = network.build(3)
    job = SpreadJob(jobs, [first, second, third, third], unreachable_after=600).await_contact()
    job.ranks.processes[2].kill()
    assert "on node2" in verdict_of(job.outcomes([0, 1, 3]), "died", (2,))


def shrink_afterwards(rank, flags):
    error = reduce_until_told(rank, flags)
    try:
        hangless.shrink()
    except dist.DistBackendError as refusal:
        return error, refusal
    total = torch.tensor([2**rank])
    dist.all_reduce(total)
    return error, total.item()


def lose(network, host, *, silently):
    """A host that loses power closes no connection; when only its processes are killed, the kernel does."""
    if silently:
        network.cut(host)
    host.kill()


def errors_and_results(outcomes, culprits, *, silently):
    cause = "unreachable" if silently else "died"
    for outcome in outcomes:
        assert outcome.exit_code == 0, outcome.output
        verdict = outcome.value[0].verdict
        assert (verdict.cause, verdict.culprits) == (cause, culprits), verdict.message
    return [outcome.value[1] for outcome in outcomes]


@pytest.mark.parametrize("silently", [True, False])
def test_the_others_go_on_without_a_killed_host(network, jobs, silently):
    first, second, third = network.build(3)
    job = SpreadJob(jobs, [first, second, second, third], shrink_afterwards).await_contact()
    lose(network, second, silently=silently)
    assert errors_and_results(job.outcomes([0, 3]), (1, 2), silently=silently) == [2**0 + 2**3] * 2


@pytest.mark.parametrize("silently", [True, False])
def test_the_first_host_is_needed_for_a_shrink_but_not_for_a_verdict(network, jobs, silently):
    first, second, third = network.build(3)
    job = SpreadJob(jobs, [first, second, third], shrink_afterwards).await_contact()
    lose(network, first, silently=silently)
    for refusal in errors_and_results(job.outcomes([1, 2]), (0,), silently=silently):
        assert isinstance(refusal, dist.DistBackendError)
        assert "node0" in str(refusal)
