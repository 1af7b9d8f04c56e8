"""Ranks whose end is the end of their monitor too, as in a container or a Slurm step."""

import os
import re

import pytest
import torch.distributed as dist
from jobs import until, verdict_of
from spread_jobs import PORTS, SpreadJob, reduce_until_told

import hangless


def ends_when_told(rank, flags):
    _, culprit, how = until(lambda: next(flags.glob("end *"), None)).name.split()
    if rank != int(culprit):
        return reduce_until_told(rank, flags)
    if how == "raises":
        raise ValueError("a bad batch")
    if how == "aborts":
        hangless.abort(reason="a bad loss")
    if how == "exits":
        dist.destroy_process_group()
    os._exit(3)


@pytest.mark.parametrize(
    ("culprit", "how", "cause", "phrase"),
    [
        (0, "raises", "raised", "a bad batch"),
        (2, "exits", "exited", "destroyed the group"),
        (0, "aborts", "aborted", "a bad loss"),
        (0, "dies", "died", "rank 0 died"),
    ],
)
def test_the_first_process_of_a_container_is_named_with_its_cause(network, jobs, culprit, how, cause, phrase):
    hosts = network.build(3)
    job = SpreadJob(jobs, hosts, ends_when_told, pid_1=culprit, unreachable_after=600).await_contact()
    (job.flags / f"end {culprit} {how}").touch()
    others = [rank for rank in range(3) if rank != culprit]
    assert phrase in verdict_of(job.outcomes(others), cause, (culprit,))


def raises_beside_a_sleeper(rank, flags):
    until((flags / "raise").exists)
    if rank == 0:
        raise ValueError("a bad batch")
    until((flags / "go on").exists)
    return reduce_until_told(rank, flags)


def test_what_a_rank_raised_outlives_its_step_although_nobody_waited_for_it_yet(network, jobs):
    first, second = network.build(2)
    job = SpreadJob(jobs, [first, first, second], raises_beside_a_sleeper, unreachable_after=600)
    (job.flags / "raise").touch()
    job.outcomes([0])
    first.kill()
    (job.flags / "go on").touch()
    assert "a bad batch" in verdict_of(job.outcomes([2]), "raised", (0,))


def test_a_container_whose_network_goes_with_it_has_died(network, jobs):
    hosts = network.build(2)
    job = SpreadJob(jobs, hosts, unreachable_after=600).await_contact()
    hosts[1].block(PORTS, "tcp flags syn drop")  # Its last packets get out, but no probe is answered.
    hosts[1].kill()
    assert "together with its monitor" in verdict_of(job.outcomes([0]), "died", (1,))


def test_a_firewall_that_resets_the_monitors_connections_kills_nobody(network, jobs):
    hosts = network.build(2)
    job = SpreadJob(jobs, hosts, waits_for_rank_1, unreachable_after=600).await_contact()
    hosts[1].block(PORTS, "reject with tcp reset")
    until(lambda: _resets_sent(hosts[1]) > 25)  # The monitor has probed the port several times by then.
    assert [(outcome.value, outcome.exit_code) for outcome in job.finish()] == [(None, 0)] * 2


def waits_for_rank_1(rank, flags):
    if rank == 1:
        until((flags / "finish").exists)
    return reduce_until_told(rank, flags)


def _resets_sent(host):
    return int(re.search(r"packets (\d+)", host.run("nft", "list", "ruleset"))[1])
