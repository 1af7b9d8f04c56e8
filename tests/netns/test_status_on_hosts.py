"""`hangless status` on hosts whose clocks are hours apart."""

import json
import sys
import time

import torch.distributed as dist
from jobs import all_reduce, until
from spread_jobs import SpreadJob


def first_is_slow_and_last_leaves(rank, flags):
    pair = dist.new_group([0, 1])
    for _ in range(16):
        time.sleep(0.05 * (rank == 0))
        all_reduce()
    if rank == 0:
        until((flags / "finish").exists)
    if rank < 2:
        dist.barrier(pair)


def test_a_host_whose_ranks_have_finished_sees_the_others_on_its_own_clock(network, jobs):
    hosts = network.build(3)
    job = SpreadJob(jobs, hosts, first_is_slow_and_last_leaves, unreachable_after=15).await_contact()
    job.outcomes([2])
    [monitor] = set(hosts[2].processes()) & set(jobs.monitors())

    def settled():
        answer = json.loads(
            hosts[2].run(sys.executable, "-m", "hangless", "status", str(monitor.pid), "--json")
        )
        return [rank["state"] for rank in answer["ranks"]] == ["running", "waiting", "exited"] and answer

    answer = until(settled)
    assert [rank["host"] for rank in answer["ranks"]] == [host.name for host in hosts]
    assert (answer["running"], answer["ranks"][1]["waits_for"]) == (True, [0])
    assert 0 < answer["ranks"][0]["seconds"] < 100
    assert answer["straggler"]["rank"] == 0
    assert 0.3 < answer["straggler"]["cost_seconds"] < answer["straggler"]["window_seconds"] < 100
    assert [outcome.exit_code for outcome in job.finish()] == [0, 0, 0]
    assert job.said() == []
