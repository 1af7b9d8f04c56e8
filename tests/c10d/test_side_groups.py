"""Side groups, between the two jobs of `two_jobs.py`."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import LONG, all_reduce, caught, die, line_of, verdict_of
from two_jobs import both_jobs, join_home, join_side_group
from waiting import until

import hangless
from hangless.rank._job import running_jobs
from hangless.record._report import FILE_NAME, read_report

SHORT = timedelta(seconds=1.5)


def run(jobs, scenario, *args, ranks=None, **settings):
    """The outcomes of these processes, and the titles of the two jobs."""
    outcomes = jobs.run(both_jobs, 4, scenario, *args, timeout=None, ranks=ranks, **settings)
    titles = [(jobs.folder / f"title-{process}").read_text() for process in range(4)]
    assert titles[0] == titles[1] != titles[2] == titles[3]
    return outcomes, titles[0], titles[2]


def trains_and_serves(process, _, init_method, home, side_first):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(process // 2)  # Only one of the jobs was restarted.
    side = join_side_group(process, init_method) if side_first else None
    join_home(process, init_method, home)
    side = side or join_side_group(process, init_method)
    weights = torch.full((3,), float(process))
    dist.all_reduce(weights)
    if side:
        side.broadcast(weights, 0).wait()
    dist.all_reduce(weights)
    dist.destroy_process_group()
    return weights[0].item(), running_jobs()


@pytest.mark.parametrize(
    ("home", "side_first", "hosts"),
    [("hangless", False, ""), ("hangless", True, "abbc"), ("gloo", False, "")],
)
def test_a_side_group_carries_weights_from_one_job_to_the_other(jobs, home, side_first, hosts):
    values = jobs.succeed(trains_and_serves, 4, home, side_first, timeout=None, hosts=hosts)
    assert values == [(2.0, [])] * 4
    assert not jobs.output()
    assert not list(jobs.folder.glob("*/*"))


def waits_in_turn(process, side):
    """Both jobs wait, through the side group, for a rank that is slow but has said so."""
    for group in filter(None, [side, dist.group.WORLD]):
        group.set_timeout(SHORT)
    if process == 1:
        with hangless.grace(LONG, "a long evaluation"):
            time.sleep(2.5 * SHORT.total_seconds())
    if process < 2:
        all_reduce()
    if side:
        all_reduce(side)
    dist.destroy_process_group()


def test_a_grace_in_one_job_holds_for_those_who_wait_behind_it_in_another(jobs):
    outcomes, _, _ = run(jobs, waits_in_turn)
    assert [(outcome.exit_code, outcome.output) for outcome in outcomes] == [(0, "")] * 4


def loses_a_server(process, side, catches):
    if process == 3:
        die()
    if process == 1:
        return caught(all_reduce)
    return caught(all_reduce, side) if catches else all_reduce(side)


@pytest.mark.parametrize(("catches", "hosts"), [(False, ""), (True, "abcc")])
def test_a_death_is_told_in_both_jobs_and_the_rank_between_is_not_blamed(jobs, catches, hosts):
    outcomes, trainer, server = run(jobs, loses_a_server, catches, hosts=hosts)
    message = verdict_of([outcomes[0], outcomes[2]], "died", (2,))
    assert message.startswith(f"rank 2 (rank 1 of {server}")
    assert f"rank 0: rank 0 of {trainer}" in message
    assert f"ranks 1-2: ranks 0-1 of {server}" in message
    passed_on = verdict_of([outcomes[1]], "died", ())
    assert passed_on.startswith(f'in side group "weights": rank 2 (rank 1 of {server}')


def loses_a_trainer(process, side):
    if process == 1:
        raise ValueError("no more data")
    return all_reduce() if process == 0 else caught(all_reduce, side)


def test_the_side_group_hears_of_a_fault_outside_it(jobs):
    outcomes, trainer, _ = run(jobs, loses_a_trainer)
    verdict_of([outcomes[0]], "raised", (1,))
    message = verdict_of(outcomes[2:], "raised", ())
    assert message.startswith(f"in {trainer}: rank 1 raised ValueError: no more data")


def has_a_server_that_raises(process, side):
    if process == 3:
        raise ValueError("a bad prompt")
    return side and all_reduce(side)


def test_a_job_that_ends_over_the_side_groups_verdict_has_that_as_its_own(jobs):
    _, _, server = run(jobs, has_a_server_that_raises)
    jobs.output()
    verdict = read_report(jobs.folder / server.removeprefix("job ") / FILE_NAME).verdict
    assert (verdict.cause, verdict.culprits) == ("raised", (1,))


def has_a_sleeping_server(process, side):
    if process == 3:
        time.sleep(LONG)
    if process == 0:
        side.set_timeout(SHORT)
    if process == 1:
        return None
    error = caught(all_reduce, side)
    if process == 2:  # It finds out that its own job cannot go on either.
        dist.group.WORLD.set_timeout(SHORT)
        return caught(all_reduce)
    return error


def test_a_culprit_has_its_own_number_in_each_job(jobs):
    (trainer, server), _, title = run(jobs, has_a_sleeping_server, ranks=[0, 2])
    assert verdict_of([trainer], "absent", (2,)).startswith(f"rank 2 (rank 1 of {title}")
    verdict_of([server], "absent", (1,))


def has_a_sleeping_trainer(process, side):
    if process == 1:
        time.sleep(LONG)  # The cause of it all.
    if process == 0:
        return all_reduce()
    side.set_timeout(SHORT)
    return caught(all_reduce, side)


def test_a_chain_of_waits_is_followed_into_another_job(jobs):
    outcomes, trainer, _ = run(jobs, has_a_sleeping_trainer, ranks=[2, 3], hosts="abcc")
    message = verdict_of(outcomes, "absent", ())
    assert message.startswith(f"rank 1 of {trainer} ")
    assert line_of(has_a_sleeping_trainer, "The cause of it all") in message
    assert f"the default group of {trainer}" in message


def has_a_cycle(process, side):
    """Process 2 waits for 3 at home. In the side group, 3 waits for 0, and 0 for 2."""
    if process == 1:
        return caught(all_reduce)
    if process == 0:
        return caught(lambda: side.recv([torch.ones(1)], 1, 0).wait())
    if process == 2:
        return caught(lambda: dist.barrier())
    return caught(lambda: side.recv([torch.ones(2)], 0, 0).wait())


def test_a_cycle_through_two_jobs_is_proved_long_before_the_timeout(jobs):
    outcomes, _, _ = run(jobs, has_a_cycle)
    for outcome in outcomes:
        assert outcome.value.verdict.cause == "deadlock", outcome.traceback
        message = str(outcome.value)
        assert "No other thread could end these waits" in message
        for call in ("torch.ones(1)", "torch.ones(2)", "dist.barrier"):
            assert line_of(has_a_cycle, call) in message


def stock_home_loses_a_rank(process, _, init_method):
    join_home(process, init_method, "gloo")
    side = join_side_group(process, init_method)
    if not side:
        return None
    all_reduce(side)
    return die() if process == 3 else caught(all_reduce, side)


def test_a_rank_of_a_stock_job_is_named_by_its_rank_there(jobs):
    outcomes = jobs.run(stock_home_loses_a_rank, 4, timeout=None, ranks=[0, 2])
    message = verdict_of(outcomes, "died", (2,))
    assert message.startswith("rank 2 (rank 1 of the job at ")
    assert "ranks 1-2: ranks 0-1 of the job at " in message


def shrinks_the_side_group(process, side):
    if process == 3:
        die()
    total = None
    if side:
        caught(all_reduce, side)
        smaller = hangless.shrink(side)
        total = torch.ones(1)
        smaller.allreduce([total]).wait()
        dist.destroy_process_group(smaller)
        until(lambda: len(running_jobs()) == 1)
    if process < 2:
        all_reduce()
    return total


def test_a_trainer_outlives_a_server_and_shrinks_the_side_group(jobs):
    outcomes, _, _ = run(jobs, shrinks_the_side_group, ranks=[0, 1, 2])
    assert [(outcome.exit_code, outcome.value) for outcome in outcomes] == [(0, 2), (0, None), (0, 2)]
