"""What `hangless.steps` gives the loop, and what becomes of a loop that is left or repeated."""

import logging
import re

import pytest
import torch
from counting_jobs import notices, run_script

import hangless
from hangless.recovery.loop import _steps


def test_without_run_and_a_folder_it_is_a_plain_range_and_says_so_once(caplog, monkeypatch):
    monkeypatch.setattr(_steps, "_said", set())
    with caplog.at_level(logging.WARNING, "hangless"):
        loops = [hangless.steps(total, model=torch.nn.Linear(1, 1)) for total in (3, 0, -1)]
    assert loops == [range(3), range(0), range(0)]
    [message] = caplog.messages
    assert "plain range" in message


def test_total_is_free_as_a_keyword():
    assert list(hangless.steps(2, total=torch.nn.Linear(1, 1))) == [0, 1]


@pytest.mark.parametrize(
    ("total", "objects", "message"),
    [
        (1e4, {}, "the total must be a whole number of steps, not 10000.0"),
        (True, {}, "the total must be a whole number"),
        (1, {"best": 0.5}, "best is a float, which has no state_dict and load_state_dict."),
        (1, {"data": torch.utils.data.DataLoader([1])}, "StatefulDataLoader has both"),
        (1, {"snapshot_every": 5}, "use the variable HANGLESS_SNAPSHOT_EVERY"),
    ],
)
def test_bad_arguments(total, objects, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        hangless.steps(total, **objects)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "often", ""])
def test_bad_intervals(value):
    with pytest.raises(
        (TypeError, ValueError), match="snapshot_every must be a whole number of steps above 0"
    ):
        hangless.Options(snapshot_every=value)


def test_options_in_code_set_the_interval_and_the_folder(tmp_path):
    script = """
dist.destroy_process_group()
options = hangless.Options(snapshot_every=4, snapshot_dir="kept")
store = dist.FileStore(f"store-{attempt}", 2)
dist.init_process_group("hangless", store=store, rank=rank, world_size=2, pg_options=options)
loop = hangless.steps(10, model=model)
say(len(loop), hangless.get_options().snapshot_every)
for step in loop:
    work()
    if (attempt, rank, step) == (0, 1, 7):
        die()
"""
    ended = run_script(tmp_path, script, restarts=1)
    assert (ended.returncode, ended.stdout) == (0, "10 4\n6 4\n"), ended.stderr
    assert [path.name.split("-")[1] for path in (tmp_path / "kept").iterdir()] == ["10"]


FAILS_AFTERWARDS = """
from tqdm import tqdm

def train():
    loop = hangless.steps(9, model=model)
    bar = tqdm(loop, disable=True)
    for {target} in {iterable}:
        say("step", step)
        work()
        if attempt == 0 and step == 1:  # As if by a clock, or by a count that is in no snapshot.
            {leave}

train()
meet()
if (attempt, rank) == (0, 1):
    die()
meet()
say("count", count())
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("target", "iterable", "leave"),
    [("step", "loop", "break"), ("_, step", "enumerate(loop)", "return 1"), ("step", "bar", "break")],
)
def test_a_loop_that_was_left_on_purpose_is_not_run_again(tmp_path, target, iterable, leave):
    script = FAILS_AFTERWARDS.format(target=target, iterable=iterable, leave=leave)
    ended = run_script(tmp_path, script, "--snapshot-dir=kept", restarts=1)
    assert (ended.returncode, ended.stdout) == (0, "step 0\nstep 1\ncount 2\n"), ended.stderr
    assert "going on after the loop, which was left in step 1" in notices(ended)
    assert "the snapshot of step 1 is saved" in ended.stderr


@pytest.mark.integration
@pytest.mark.parametrize("iterable", ["loop", "bar"])
def test_a_step_that_raised_on_all_ranks_is_not_taken_for_a_break(tmp_path, iterable):
    script = FAILS_AFTERWARDS.format(target="step", iterable=iterable, leave="meet(), int('x')")
    ended = run_script(tmp_path, script, restarts=1)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.splitlines() == [*(f"step {step}" for step in (0, 1, *range(1, 9))), "count 9"]


def test_a_second_loop_is_a_plain_range_and_runs_again_from_the_end_of_the_first(tmp_path):
    script = """
for phase in "ab":
    for step in hangless.steps(3, model=model):
        say(phase, step)
        work()
        if (attempt, rank, phase, step) == (0, 1, "b", 2):
            die()
meet()
say("count", count())
"""
    ended = run_script(tmp_path, script, restarts=1)
    assert ended.stdout.split("\n")[:-1] == ["a 0", "a 1", "a 2", *["b 0", "b 1", "b 2"] * 2, "count 6"]
    assert "only the first loop over steps() keeps snapshots" in ended.stderr


def test_ranks_that_never_meet_in_the_loop_and_leave_it_at_different_steps_are_not_held_up(tmp_path):
    script = """
for step in hangless.steps(3000, model=model):
    if rank == 1 and step == 5:
        break
meet()
say("done")
"""
    ended = run_script(tmp_path, script, restarts=1, every="auto")
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "done\n", "")


def test_automatic_snapshots_go_on_all_through_the_loop(tmp_path):
    script = """
class Counter:
    taken = 0
    def state_dict(self):
        self.taken += 1
        return {}
    def load_state_dict(self, state):
        say("restored")

counter = Counter()
for step in hangless.steps(10**9, model=model, counter=counter):
    assert count() == step
    if attempt:
        say(step > 1)
        break
    time.sleep(0.005)
    work()
    if rank == 1 and counter.taken == 6:
        die()
"""
    ended = run_script(tmp_path, script, restarts=1, every="auto")
    assert (ended.returncode, ended.stdout) == (0, "restored\nTrue\n"), ended.stderr


def test_a_plan_that_was_made_during_quick_steps_is_not_kept_when_they_slow_down(tmp_path):
    script = """
class Slow:
    taken = 0
    def state_dict(self):
        self.taken += 1
        time.sleep(0.01 * (self.taken == 1))  # With a step of microseconds, the next is planned far ahead.
        return {}
    def load_state_dict(self, state):
        pass

slow = Slow()
for step in hangless.steps(10**9, slow=slow):
    if slow.taken == 2:
        break
    time.sleep(0.2 * (step > 0))
say(step < 100)
"""
    ended = run_script(tmp_path, script, ranks=1, every="auto")
    assert (ended.returncode, ended.stdout) == (0, "True\n"), ended.stderr
