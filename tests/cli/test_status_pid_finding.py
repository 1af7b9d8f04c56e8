"""The rules of `hangless status --pid`, on made-up readings and stacks."""

from types import SimpleNamespace

import pytest

from hangless.cli.status.outside._finding import find
from hangless.cli.status.outside._numbering import LocalJob
from hangless.cli.status.outside._report import build_status
from hangless.cli.status.outside._sampling import RankReading, State
from hangless.cli.status.outside._stacks import waiting_call
from hangless.record._snapshot import Frame, Thread


def at(line, file="train.py"):
    return (Thread("MainThread", (Frame(file, line, "step"),)),)


# One letter for each rank. A capital letter is a rank whose main thread is awake.
READINGS = {
    "w": {"state": State.WAITING, "threads": at(1), "call": "barrier"},
    "v": {"state": State.WAITING, "threads": at(2), "call": "broadcast"},
    "s": {"state": State.STILL, "threads": at(3)},
    "t": {"state": State.STILL, "threads": at(4)},
    "m": {"state": State.MOVING, "threads": at(5)},
    "c": {"state": State.MOVING, "threads": at(6), "communicates": True},
    "z": {"state": State.STOPPED, "threads": at(7)},
    "e": {"state": State.ENDED},
    "k": {"state": State.ENDED, "failure": "killed by SIGKILL"},
    "u": {"state": State.UNREAD},
}


@pytest.mark.parametrize(
    ("letters", "elsewhere", "kind", "apart", "certainty"),
    [
        ("wws", 0, "outside", (2,), "likely"),
        ("ws", 0, "outside", (1,), "likely"),
        ("wwst", 0, "outside", (2, 3), "likely"),
        ("wws", 3, "outside", (2,), "possible"),
        ("wsu", 0, "outside", (1,), "possible"),
        ("WWs", 0, "outside", (2,), "possible"),
        ("wwm", 0, "outside", (2,), "possible"),
        ("wss", 0, "outside", (1, 2), "possible"),
        ("wwv", 0, "minority", (2,), "possible"),
        ("sst", 0, "minority", (2,), "possible"),
        ("SSt", 0, "split", (), "unknown"),
        ("wv", 0, "split", (), "unknown"),
        ("wwvv", 0, "split", (), "unknown"),
        ("st", 0, "split", (), "unknown"),
        ("www", 0, "same", (), "unknown"),
        ("s", 3, "same", (), "unknown"),
        ("zzz", 0, "same", (), "unknown"),
        ("ccc", 0, "moving", (), "likely"),
        ("ccc", 3, "moving", (), "possible"),
        ("wwcc", 0, "moving", (), "possible"),
        ("wmm", 0, "moving", (), "possible"),
        ("sm", 0, "moving", (), "possible"),
        ("mee", 0, "moving", (), "possible"),
        ("wzs", 0, "stopped", (1,), "likely"),
        ("z", 3, "stopped", (0,), "likely"),
        ("wwe", 0, "ended", (2,), "likely"),
        ("mke", 0, "ended", (1,), "likely"),
        ("se", 0, "ended", (1,), "possible"),
    ],
)
def test_the_finding(letters, elsewhere, kind, apart, certainty):
    ranks = [
        RankReading(number, 100 + number, awake=letter.isupper(), **READINGS[letter.lower()])
        for number, letter in enumerate(letters)
    ]
    job = LocalJob("RANK", len(ranks) + elsewhere, dict.fromkeys(range(len(ranks))))
    finding = find(job, ranks)
    assert (finding.kind, finding.apart, finding.certainty) == (kind, apart, certainty)


def test_the_users_text_cannot_steer_the_terminal_or_add_lines():
    ranks = [RankReading(0, 100, State.STILL, at(1, "a\x1b[2J\nb.py")), RankReading(1, 101, **READINGS["w"])]
    job = LocalJob("RANK", 2, dict.fromkeys(range(2)))
    status = build_status(99, job, ranks, find(job, ranks), {}, 1.0)
    assert r"rank 0 stands apart at a\x1b[2J\nb.py:1" in status.message


@pytest.mark.parametrize(
    ("frames", "call"),
    [
        ("distributed/c10d_logger.py:wrapper distributed/distributed_c10d.py:barrier", "barrier"),
        ("nn/parallel/distributed.py:forward nn/parallel/distributed.py:_pre_forward", "DDP's forward"),
        ("nn/parallel/distributed.py:forward nn/modules/linear.py:forward", None),
        ("distributed/_functional_collectives.py:wait_tensor _ops.py:__call__", "wait_tensor"),
        ("distributed/checkpoint/filesystem.py:_write_item", None),
        ("utils/data/dataloader.py:__next__", None),
    ],
)
def test_only_the_innermost_frames_make_a_wait(frames, call):
    places = (word.split(":") for word in frames.split())
    stack = tuple(Frame(f"/site-packages/torch/{file}", 1, function, True) for file, function in places)
    assert waiting_call(stack, SimpleNamespace(pid=0, thread_names={})) == call


@pytest.mark.parametrize(("thread", "call"), [("pt_nccl_watchdg", "item"), ("pt_gloo_runloop", None)])
def test_reading_a_result_is_a_wait_only_under_nccl(tmp_path, thread, call):
    (tmp_path / "train.py").write_text("print(loss.item())\n")
    stack = (Frame(str(tmp_path / "train.py"), 1, "step"),)
    assert waiting_call(stack, SimpleNamespace(pid="self", thread_names={1: thread})) == call
