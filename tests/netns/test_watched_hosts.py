"""Watch mode between hosts that share no clock and no loopback, and whose links can fail."""

import time

import torch
import torch.distributed as dist
from jobs import LONG, until
from spread_jobs import SpreadJob


def test_a_death_on_another_host_is_named(network, watched):
    first, second, third = network.build(3)
    job = SpreadJob(watched.jobs, [first, second, third, third], watch=1, unreachable_after=600)
    job.await_contact().ranks.processes[2].kill()
    assert "on node2" in watched.verdict("died", (2,))


def test_a_host_that_loses_power_is_named_long_before_torchs_timeout(network, watched):
    first, second = network.build(2)
    SpreadJob(watched.jobs, [first, first, second], watch=1).await_contact()
    network.cut(second)
    second.kill()
    assert "on node1" in watched.verdict("unreachable", (2,))


def takes_another_branch(rank, flags):
    until((flags / "finish").exists)
    dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(1))


def test_a_mismatch_is_found_whatever_the_clocks_say(network, watched):
    first, second, third = network.build(3)
    job = SpreadJob(watched.jobs, [first, second, third], takes_another_branch, watch=1).await_contact()
    (job.flags / "finish").touch()
    watched.verdict("mismatch", (2,))


def sends_and_then_waits(rank, flags):
    """Rank 0's send ends at once, while its bytes wait for the link. Then each rank waits for the other."""
    tensor = torch.ones(1)
    if rank == 1:
        dist.recv(tensor, 0)
    else:
        until((flags / "finish").exists)
        dist.send(tensor, 1)
        (flags / "sent").touch()
    dist.barrier()


def test_a_message_that_is_held_up_on_its_way_is_no_deadlock(network, watched):
    first, second = network.build(2)
    settings = {"watch": 1, "unreachable_after": LONG}
    job = SpreadJob(watched.jobs, [first, second], sends_and_then_waits, **settings).await_contact()
    # Only the data is held up: the monitors go on, and see both ranks wait.
    rule = "add table inet held; add chain inet held in { type filter hook input priority 0; }; "
    second.run("nft", f"{rule}add rule inet held in tcp dport != 29600-29699 tcp sport != 29600-29699 drop")
    (job.flags / "finish").touch()
    until((job.flags / "sent").exists)
    time.sleep(3)  # Far longer than the proof of a deadlock takes.
    second.run("nft", "delete table inet held")
    assert [outcome.exit_code for outcome in job.outcomes()] == [0, 0]
    until(lambda: not watched.jobs.monitors())
    assert job.said() == [] and not watched.reports()


def test_an_outage_that_heals_raises_no_alarm(network, watched):
    first, second = network.build(2)
    job = SpreadJob(watched.jobs, [first, first, second], watch=1, unreachable_after=LONG).await_contact()
    network.cut(second)
    time.sleep(2)
    network.heal(second)
    assert [outcome.exit_code for outcome in job.finish()] == [0] * 3
    until(lambda: not watched.jobs.monitors())
    assert job.said() == [] and not watched.reports()
