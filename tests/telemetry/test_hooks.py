"""The `on_verdict` command: what it gets, and what it costs when it fails."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from jobs import all_reduce, caught, is_running, own_monitor, verdict_of
from published import Hook, events_in, facts
from waiting import until

import hangless
from hangless._options import resolve
from hangless.record._event_settings import EventSettings
from hangless.record._events import EventKind, new_event
from hangless.telemetry import _hook
from hangless.telemetry._publisher import Publisher

SHELL_TEXT = "$(touch pwned); `touch pwned` > pwned"


def raises_shell_text(rank, world_size, init_method, folder, words):
    os.chdir(folder)
    os.environ["PYTHONPATH"] = str(folder / "library")
    options = hangless.Options(on_verdict=words)
    dist.init_process_group("hangless", init_method, rank=rank, world_size=world_size, pg_options=options)
    if rank == 1:
        raise ValueError(SHELL_TEXT)
    all_reduce()


def test_the_command_runs_where_the_ranks_do_and_no_text_meets_a_shell(jobs, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "notify.py").write_text(
        "import json, sys; json.dump([sys.argv[1:], json.load(sys.stdin)], open('got.json', 'w'))"
    )
    arguments = [SHELL_TEXT, "", "*", "$HOME"]
    jobs.run(raises_shell_text, 2, tmp_path, [Path(sys.executable), "-m", "notify", *arguments], timeout=None)
    got_arguments, event = json.loads((tmp_path / "got.json").read_text())
    assert got_arguments == arguments
    assert SHELL_TEXT in event["message"]
    assert not list(tmp_path.glob("**/pwned"))


def fails(rank, folder, secret):
    if rank == 1:
        raise ValueError("bad batch")
    assert secret not in " ".join(own_monitor().cmdline())
    error = caught(all_reduce)
    assert not events_in(folder, kind="warning")  # The hook has not been killed yet.
    return error


def test_a_hook_that_hangs_costs_one_warning_and_the_verdict_does_not_wait_for_it(jobs, tmp_path):
    child = tmp_path / "child"
    hook = shlex.join(["sh", "-c", f"sleep 600 & echo $! > {child}; wait", "token-1234"])
    ranks = jobs.start(fails, 2, jobs.folder, "token-1234", on_verdict=hook, hosts="aa")
    verdict_of(ranks.wait(60, [0]), "raised", (1,))
    output = jobs.output()
    assert output.count("on_verdict") == 1
    assert "the on_verdict command 'sh' was killed after its limit of 10 s" in output
    assert not is_running(int(child.read_text()))
    assert list(map(facts, events_in(jobs.folder))) == [
        ("verdict", "raised", [1], "code"),
        ("warning", None, [], "setup"),
    ]
    assert "token-1234" not in output + str(events_in(jobs.folder))


def publish(root, hook, *messages):
    """Publishes verdicts in this process, and returns the warnings."""
    warnings = []
    publisher = Publisher(EventSettings(root=str(root), hook=tuple(hook)), warnings.append)
    for message in messages:
        publisher.publish(new_event(EventKind.VERDICT, message))
    publisher.close()
    return warnings


@pytest.mark.parametrize(
    ("hook", "said"),
    [
        (["sh", "-c", "echo one >&2; echo no route >&2; exit 7"], "'sh' exited with status 7 ('no route')"),
        (
            ["sh", "-c", r"printf '\033[2J\377' >&2; kill -9 $$"],
            r"'sh' died of signal 9 ('\x1b[2J" "\ufffd')",
        ),
        (["/no/such/program"], "'program' could not be started ([Errno 2] No such file or directory"),
        (["/"], "could not be started ([Errno 13] Permission denied"),
        (["sh", "-c", "exec yes flood >&2"], "'sh' was killed after its limit of 0.5 s ('f"),
        (["sh", "-c", "exec 2>&-; trap '' TERM; sleep 600"], "'sh' was killed after its limit of 0.5 s."),
    ],
)
def test_a_hook_that_fails_costs_one_warning_and_no_event(tmp_path, monkeypatch, hook, said):
    if "limit" in said:
        monkeypatch.setattr(_hook, "TIMEOUT", 0.5)
    [warning] = publish(tmp_path, hook, "first", "second")
    assert said in warning
    assert [each["message"] for each in events_in(tmp_path, kind="verdict")] == ["first", "second"]
    assert len(events_in(tmp_path, kind="warning")) == 1


def test_a_hook_need_not_read_and_may_leave_work_running(tmp_path):
    os.mkfifo(tmp_path / "go")
    hook = ["sh", "-c", '(read _ < "$0/go"; echo late >&2; touch "$0/done") &', str(tmp_path)]
    assert publish(tmp_path, hook, "x" * 2**20) == []
    (tmp_path / "go").write_text("\n")
    until((tmp_path / "done").exists)


def test_the_hook_runs_although_the_disk_fails(tmp_path):
    (tmp_path / "file").touch()
    hook = Hook(tmp_path)
    [warning] = publish(tmp_path / "file" / "root", hook.words, "first", "second")
    assert warning.startswith("an event could not be written: ")
    assert sorted(each["message"] for each in hook.runs) == ["first", "second"]


FORKS_ITS_RANKS = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def train(rank):
    dist.init_process_group("hangless", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    try:
        dist.barrier() if rank else dist.broadcast(torch.ones(1), 0)
    except dist.DistBackendError:
        pass

mp.start_processes(train, nprocs=2, start_method="fork")
"""


def test_ranks_that_multiprocessing_has_forked_wait_for_the_hook(jobs, tmp_path):
    hook = Hook(tmp_path, seconds=1)
    env = os.environ | {"HANGLESS_DIR": str(jobs.folder), "HANGLESS_ON_VERDICT": str(hook)}
    command = [sys.executable, "-c", FORKS_ITS_RANKS, tmp_path / "store"]
    subprocess.run(command, env=env, check=True, timeout=100, stderr=subprocess.DEVNULL)
    assert [each["cause"] for each in hook.runs] == ["mismatch"]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("notify --to 'the team' $HOME;", ("notify", "--to", "the team", "$HOME;")),
        (Path("my hooks/notify"), ("my hooks/notify",)),
        (["notify", "", Path("a b")], ("notify", "", "a b")),
    ],
)
def test_a_command_is_split_once(value, words):
    options = hangless.Options(on_verdict=value)
    assert hangless.Options(on_verdict=options.on_verdict).on_verdict == words
    assert resolve(hangless.Options(), {"HANGLESS_ON_VERDICT": shlex.join(words)}).on_verdict == words


@pytest.mark.parametrize("value", ["", " ", "notify 'open", "a\0b", [], [""], ["notify", 3], 3, print, b"ls"])
def test_what_is_no_command_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="on_verdict must be a program and its arguments"):
        hangless.Options(on_verdict=value)
