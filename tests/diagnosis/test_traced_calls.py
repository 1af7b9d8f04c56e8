"""What a trace adds to a rank's calls, and what verdicts then say."""

import pytest
from msgspec.structs import replace
from snapshot_builder import NOW, SAVE, STEP, Scene, says

from hangless.diagnosis import _text as text
from hangless.record._frames import is_library, shortened
from hangless.record._snapshot import Frame, Kind, Site, Stacks, Thread
from hangless.record._traces import with_stacks

PACKAGES = "/venv/lib/python3.11/site-packages"
COMM = Frame(f"{PACKAGES}/deepspeed/comm/torch.py", 90, "all_reduce", library=True)
IN_LIBRARY = Site(COMM.file, COMM.line, COMM.function, library=True)


def own(line, function="main"):
    return Frame("/home/me/train.py", line, function)


def torch(file, line, function):
    return Frame(f"{PACKAGES}/torch/{file}", line, function, library=True)


BACKWARD = torch("autograd/graph.py", 979, "_engine_run_backward")


def trace(scene, rank, *threads, at=NOW, other="saver"):
    """Gives the rank a trace. Each thread is a list of frames, and the first is the main thread."""
    names = ["MainThread", other]
    stacks = Stacks(at, tuple(Thread(name, tuple(each)) for name, each in zip(names, threads, strict=False)))
    scene.set(rank, operations=with_stacks(scene.ranks[rank].operations, stacks))
    return [text.line(call.site) for call in scene.ranks[rank].operations]


def last_line(finding):
    return finding.verdict.message.rpartition("\n")[2].strip()


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        (COMM.file, "deepspeed/comm/torch.py"),
        ("/usr/lib/python3/dist-packages/six.py", "six.py"),
        (
            f"{PACKAGES}/lightning/pytorch/trainer/connectors/logger_connector/result.py",
            "lightning/.../result.py",
        ),
    ],
)
def test_an_installed_file_is_shown_with_its_package(file, shown):
    assert is_library(file, ())
    assert text.line(Frame(file, 1, "f", library=True)) == f"{shown}:1 in f"


def test_a_deep_stack_keeps_the_users_innermost_frame():
    frames = [own(1), *[COMM] * 200, own(2), replace(COMM, line=3), *[COMM] * 200]
    kept = shortened(frames, 24)
    assert len(kept) == 24
    assert [frame.line for frame in kept if frame != COMM] == [1, 2, 3]


def test_only_the_call_that_the_thread_is_in_gets_its_line():
    scene = Scene(2).done(0, site=IN_LIBRARY).call(0, site=IN_LIBRARY, waiters=0).call(0, site=IN_LIBRARY)
    line = "deepspeed/comm/torch.py:90 in all_reduce"
    assert trace(scene, 0, [own(7), COMM]) == [line, line, f"train.py:7 in main, via {line}"]


def test_a_trace_says_nothing_of_a_later_call():
    scene = Scene(2).call(0, site=IN_LIBRARY, waiters=0).call(0, site=IN_LIBRARY, waited=1.0)
    trace(scene, 0, [own(7), COMM], at=NOW - 5)
    assert [(call.site, call.stack) for call in scene.ranks[0].operations] == [(IN_LIBRARY, None)] * 2


def test_two_threads_at_one_line_are_not_told_apart_but_are_reported():
    scene = Scene(2).call(0, site=IN_LIBRARY).call(0, site=IN_LIBRARY).call(1, site=IN_LIBRARY, count=3)
    assert not any("train.py" in line for line in trace(scene, 0, [own(7), COMM], [own(9), COMM]))
    says(scene.failure("mismatch", ()), "Two threads share this group, so", "a group of its own")


def test_calls_from_different_threads_are_pointed_out_even_if_no_rank_shows_both():
    scene = Scene(2).call(0, Kind.BARRIER, site=IN_LIBRARY).call(1)
    trace(scene, 0, [own(7)], [COMM])
    trace(scene, 1, [own(88, "step")])
    finding = scene.failure("mismatch", ())
    says(finding, "in all_reduce, on thread saver", "came from different threads")
    assert "share this group" not in finding.verdict.message


def test_autograds_thread_continues_the_main_one():
    scene = Scene(2).call(0, Kind.BARRIER, site=IN_LIBRARY).call(1)
    [line] = trace(scene, 0, [own(7), BACKWARD], [COMM], other="Dummy-1")
    assert line == "train.py:7 in main, via deepspeed/comm/torch.py:90 in all_reduce"
    trace(scene, 1, [own(88, "step")])
    assert "thread" not in scene.failure("mismatch", ()).verdict.message


def test_a_hooks_callback_is_no_second_thread():
    scene = Scene(2).call(0, Kind.BARRIER, site=IN_LIBRARY).call(1)
    trace(scene, 0, [own(7), BACKWARD], [COMM], other="hangless-futures")
    trace(scene, 1, [own(88, "step")])
    assert last_line(scene.failure("mismatch", ())).startswith("Look for a branch")


def test_frames_of_torch_are_shown_only_where_nothing_else_differs():
    scene = Scene(2).call(0, site=IN_LIBRARY).call(1, count=3)
    trace(scene, 0, [own(7), torch("nn/module.py", 1, "forward"), COMM])
    trace(scene, 1, [own(88, "step"), BACKWARD])
    finding = scene.failure("mismatch", ())
    says(finding, "Their stacks part")
    assert "torch/nn" not in finding.verdict.message and "torch/autograd" not in finding.verdict.message

    scene = Scene(2).call(0).call(1, count=3)
    trace(scene, 0, [own(88, "step"), BACKWARD, torch("fsdp.py", 1, "pre_backward")])
    trace(scene, 1, [own(88, "step"), BACKWARD, torch("fsdp.py", 2, "post_backward")])
    says(scene.failure("mismatch", ()), "torch/fsdp.py:1 in pre_backward", "torch/fsdp.py:2 in post_backward")


def test_a_line_that_is_known_on_one_rank_only_is_no_divergence():
    scene = Scene(3).call([0, 1], site=IN_LIBRARY, waited=61.0)
    trace(scene, 0, [own(7), COMM])
    assert "diverged" not in scene.failure("absent", [2]).verdict.message


def test_sides_with_one_line_of_the_users_show_the_callers_that_differ():
    scene = Scene(2).call(0).call(1, count=3)
    trace(scene, 0, [own(1, "<module>"), own(20), own(88, "step")])
    trace(scene, 1, [own(1, "<module>"), own(30), own(88, "step")])
    finding = scene.failure("mismatch", ())
    says(
        finding, "part below train.py:1 in <module>:", "rank 0   train.py:20 in main", "rank 1   train.py:30"
    )
    assert last_line(finding).startswith("Look for a branch")


def test_equal_stacks_in_different_folders_do_not_part():
    scene = Scene(2).call(0, site=IN_LIBRARY).call(1, site=IN_LIBRARY, count=3)
    trace(scene, 0, [own(7), COMM])
    trace(scene, 1, [replace(own(7), file="/other/train.py"), COMM])
    assert "stacks part" not in scene.failure("mismatch", ()).verdict.message


@pytest.mark.parametrize(
    ("sites", "is_claimed"),
    [
        ((STEP, STEP), True),
        ((STEP, SAVE), False),
        ((IN_LIBRARY, IN_LIBRARY), False),
        ((replace(STEP, by_torch=True),) * 2, False),
    ],
)
def test_agreement_is_claimed_only_for_one_line_of_the_users(sites, is_claimed):
    scene = Scene(2).done(0, Kind.ALL_GATHER, site=sites[0]).done(1, Kind.ALL_GATHER, site=sites[1])
    finding = scene.call(0).call(1, Kind.BARRIER).failure("mismatch", ())
    assert ("All ranks agreed" in finding.verdict.message) == is_claimed


@pytest.mark.parametrize(
    ("other", "step"),
    [
        ({"kind": Kind.BARRIER}, "Look for a branch that the ranks took differently"),
        ({"count": 3, "site": SAVE}, "Look for a branch that the ranks took differently"),
        ({"count": 3}, "Make the arguments agree."),
    ],
)
def test_a_mismatch_of_two_ranks_ends_with_a_next_step(other, step):
    assert last_line(Scene(2).call(0).call(1, **other).failure("mismatch", ())).startswith(step)


@pytest.mark.parametrize(
    ("first", "second", "step"),
    [
        ({"kind": Kind.RECV, "peer": 1}, {"kind": Kind.RECV, "peer": 0}, "Let one side send"),
        ({"kind": Kind.RECV, "peer": 1}, {}, "Look for a branch"),
        ({"group": "other"}, {}, "All ranks must use their groups in the same order."),
    ],
)
def test_a_deadlock_of_two_ranks_ends_with_a_next_step(first, second, step):
    scene = Scene(2).group("other", [0, 1]).call(0, **first).call(1, **second).threads([0, 1])
    [finding] = scene.findings()
    assert finding.verdict.cause == "deadlock"
    assert last_line(finding).startswith(step)
