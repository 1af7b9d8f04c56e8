"""Verdicts show the user's line, whichever library or thread made the call."""

import _thread
import gc
import os
import re
import threading
import time
import weakref

import made_up_trainer
import pytest
import torch
import torch.distributed as dist
from jobs import LONG, all_reduce, caught, die, is_waiting, line_of, verdict_of
from torch.distributed.device_mesh import init_device_mesh
from waiting import until

import hangless
from hangless.cli.explain._rank_details import describe_rank
from hangless.cli.views._page import render_page
from hangless.rank.process import _tracer
from hangless.record._report import read_report

AVERAGE = "coach/torch.py:6 in average"


@pytest.fixture
def packages(tmp_path):
    return made_up_trainer.install(tmp_path)


def row(message, start):
    """The first line of the message's body that begins like this."""
    return next(line for line in message.split("\n")[1:] if line.strip().startswith(start))


def evaluates_alone(rank, packages):
    coach = made_up_trainer.load(packages)

    def callback():
        if rank == 0:
            coach.evaluate()

    coach.fit(callback)


@pytest.mark.parametrize("hosts", ["", "ab"], ids=["one host", "two hosts"])
def test_each_side_has_the_users_line_and_the_librarys(jobs, packages):
    message = verdict_of(jobs.run(evaluates_alone, 2, packages), "mismatch", ())
    evaluate = f"{line_of(evaluates_alone, 'coach.evaluate')} in callback"
    fit = f"{line_of(evaluates_alone, 'coach.fit')} in evaluates_alone"
    assert row(message, "rank 0").endswith(f"{evaluate}, via {AVERAGE}")
    assert row(message, "rank 1").endswith(f"{fit}, via {AVERAGE}")
    parting = f"""
  Their stacks part below {fit}:
  rank 0   coach/loop.py:9 in fit
           {evaluate}
           coach/loop.py:13 in evaluate
           {AVERAGE}
  rank 1   coach/loop.py:8 in fit
           {AVERAGE}
"""
    assert parting in message
    assert "agreed up to" not in message

    [path] = jobs.folder.glob("*/report.json")
    report = read_report(path)
    details = "\n".join(describe_rank(report.snapshot.ranks[0], ended=False))
    assert re.search(r"loop.py:9 in fit\n.* in callback\n.*loop.py:13 in evaluate\n", details)
    stacks = render_page("job", [], report.snapshot, []).partition('id="stacks"')[2]
    for frame in (evaluate, "coach/loop.py:8 in fit", "coach/loop.py:9 in fit"):
        assert stacks.count(frame) == 1


def one_fails(rank, packages, fault):
    coach = made_up_trainer.load(packages)
    if rank == 0:
        fault(coach)
    coach.fit()


def dies(coach):
    die()


def aborts(coach):
    coach.fit(hangless.abort, steps=1)


def sleeps(coach):
    coach.fit(lambda: time.sleep(LONG))


def receives(coach):
    dist.recv(torch.ones(1), 1)


@pytest.mark.parametrize(
    ("fault", "cause", "culprits", "timeout"),
    [
        (dies, "died", (0,), LONG),
        (aborts, "aborted", (0,), LONG),
        (sleeps, "absent", (0,), 1),
        (receives, "deadlock", (), LONG),
    ],
)
def test_every_cause_shows_the_line_of_a_waiting_rank(jobs, packages, fault, cause, culprits, timeout):
    outcomes = jobs.run(one_fails, 2, packages, fault, timeout=timeout, ranks=[1])
    message = verdict_of(outcomes, cause, culprits)
    if cause != "aborted":  # Rank 1 may be between two calls when rank 0 aborts.
        assert f"{line_of(one_fails, 'coach.fit')} in one_fails, via {AVERAGE}" in row(message, "rank 1")
    if cause == "absent":
        assert re.search(r"stacks part below .*\n.*one_fails\n", message)


def waits_later(rank, packages):
    coach = made_up_trainer.load(packages)
    if rank == 0:
        die()
    work = coach.start()
    work.wait()


def test_an_asynchronous_call_is_not_given_the_line_of_its_wait(jobs, packages):
    message = verdict_of(jobs.run(waits_later, 2, packages, ranks=[1]), "died", (0,))
    assert row(message, "rank 1").endswith(
        f"{AVERAGE}; now at {line_of(waits_later, '.wait')} in waits_later"
    )


def builds_arguments(rank, packages):
    made_up_trainer.load(packages)
    from coach.arguments import Arguments

    if rank == 0:
        Arguments()
    all_reduce()


def test_generated_code_is_not_the_users(jobs, packages):
    message = verdict_of(jobs.run(builds_arguments, 2, packages), "mismatch", ())
    assert f"{line_of(builds_arguments, 'Arguments()')} in builds_arguments, via" in row(message, "rank 0")
    assert "<string>" not in message


def logs_in_another_order(rank, packages):
    coach = made_up_trainer.load(packages)
    if rank == 0:
        coach.evaluate()  # accuracy
    coach.evaluate()  # loss
    if rank != 0:
        coach.evaluate()  # late


def test_call_sites_compares_the_users_line(jobs, packages):
    message = verdict_of(jobs.run(logs_in_another_order, 2, packages, call_sites="error"), "mismatch", ())
    assert line_of(logs_in_another_order, "# accuracy") in row(message, "rank 0")
    assert line_of(logs_in_another_order, "# loss") in row(message, "rank 1")


def saves_in_background(rank, packages, folder):
    coach = made_up_trainer.load(packages)
    threading.excepthook = lambda error: None
    all_reduce()
    if rank == 0:
        # Neither the user nor a package has a frame on this thread.
        coach.in_background(dist.barrier)
        until(lambda: is_waiting(os.getpid(), folder, "barrier"))
    else:
        until(lambda: (folder.parent / "both").exists())
    return caught(all_reduce_then_tell, folder.parent / "both")


def all_reduce_then_tell(path):
    work = all_reduce(async_op=True)
    path.touch()
    work.wait()


def test_two_threads_that_share_a_group_are_named(jobs, packages):
    message = verdict_of(jobs.run(saves_in_background, 2, packages, jobs.folder), "mismatch", ())
    assert re.search(r"distributed_c10d.py:\d+ in barrier, on thread saver$", row(message, "rank 0"))
    assert "threading.py" not in message and "stacks part" not in message
    assert "Two threads share this group" in message
    assert "Give each thread a group of its own" in message


class Skipping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
        self.head = torch.nn.Linear(4, 1)

    def forward(self, x, skipped):
        for index, layer in enumerate(self.layers):
            x = x if index == skipped else layer(x)
        return self.head(x)


def skips_a_layer(rank):
    from torch.distributed.fsdp import fully_shard

    model = Skipping()
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.layers, model.head, model):
        fully_shard(module, mesh=mesh)
    return caught(model, torch.ones(2, 4), 1 if rank else None)


@pytest.mark.uses_dynamo
def test_a_skipped_fsdp_module_is_named(jobs):
    message = verdict_of(jobs.run(skips_a_layer, 2), "mismatch", ())
    assert row(message, "rank 0").endswith("for module layers.2")
    assert row(message, "rank 1").endswith("for module head")
    assert "agreed" not in message  # The operation before joined layers.1 with layers.2.
    assert "FSDP needs all ranks to run the same modules" in message


def cannot_take_stacks(rank):
    _tracer.sample_threads = None
    return caught(dist.barrier if rank else all_reduce)


def test_a_verdict_comes_although_the_stacks_cannot_be_taken(jobs):
    outcomes = jobs.run(cannot_take_stacks, 2)
    assert "barrier" in verdict_of(outcomes, "mismatch", ())
    assert [outcome.output.count("stacks could not be taken") for outcome in outcomes] == [1, 1]


def calls_from_a_thread_with_no_line(rank):
    gc.disable()
    tensor = torch.ones(4)
    reference = weakref.ref(tensor)
    _thread.start_new_thread(dist.group.WORLD.allreduce, ([tensor],))
    until(lambda: dist.group.WORLD._group.engine.comm.completed == 2)
    del tensor
    dist.barrier()
    until(lambda: reference() is None)


@pytest.mark.parametrize("call_sites", ["off", "warn"])
def test_finding_no_line_of_the_users_keeps_no_tensor_alive(jobs, call_sites):
    jobs.succeed(calls_from_a_thread_with_no_line, 1, call_sites=call_sites)
