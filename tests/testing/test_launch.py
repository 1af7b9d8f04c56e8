"""The low-level launcher and its fork server."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from harness_runs import all_gone

from hangless.testing.processes._fork_server import fork_server
from hangless.testing.processes._launch import UnpicklableError, launch

TIMEOUT = 60


def _describe_rank(rank: int, world_size: int, init_method: str, offset: int) -> dict[str, object]:
    import torch
    import torch.distributed as dist

    facts = {
        "threads": (len(os.listdir("/proc/self/task")), torch.get_num_threads()),
        "initialised": dist.is_initialized(),
        "cwd": os.getcwd(),
        "env": (os.environ["FROM_CALLER"], os.environ["FROM_ARGUMENT"]),
        "random": torch.rand(4).tolist(),
    }
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    total = torch.tensor(rank + offset)
    dist.all_reduce(total)
    dist.destroy_process_group()
    os.write(1, b"out ")
    os.write(2, b"err")
    return {**facts, "total": total.item()}


def test_ranks_get_the_callers_folder_and_variables(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FROM_CALLER", "a")
    with launch(_describe_rank, 2, 10, env={"FROM_ARGUMENT": "b"}) as ranks:
        outcomes = ranks.wait(TIMEOUT)
    assert [(outcome.exit_code, outcome.error) for outcome in outcomes] == [(0, None)] * 2
    assert outcomes[0].value.pop("random") != outcomes[1].value.pop("random")
    expected = {"threads": (1, 1), "initialised": False, "cwd": str(tmp_path), "env": ("a", "b"), "total": 21}
    for outcome in outcomes:
        assert outcome.value == expected
        assert outcome.output.endswith("out err")


def _joins_by_variables(*_: object) -> tuple[int, int, str]:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    facts = dist.get_rank(), dist.get_world_size(), os.environ["LOCAL_RANK"]
    dist.destroy_process_group()
    return facts


def test_ranks_form_a_job_of_their_own_from_their_variables(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"):  # As if the caller were a rank itself.
        monkeypatch.setenv(name, "7")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with (
        launch(_joins_by_variables, 2) as one,
        launch(_joins_by_variables, 2, env={"LOCAL_RANK": "0"}) as other,
    ):
        assert [outcome.value for outcome in one.wait(TIMEOUT)] == [(0, 2, "0"), (1, 2, "1")]
        assert [outcome.value for outcome in other.wait(TIMEOUT)] == [(0, 2, "0"), (1, 2, "0")]


class _NeedsTwo(Exception):
    def __init__(self, first: int, second: int) -> None:
        super().__init__(f"{first} and {second}")


def _end(rank: int, world_size: int, init_method: str) -> object:
    # A handler that imports, as a preloaded dynamo's does, makes Python forget that Ctrl-C ended it.
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        atexit.unregister(dynamo.dump_compile_times)

    def outlive_main() -> None:
        threading.main_thread().join()
        print("thread")

    atexit.register(print, "atexit")
    threading.Thread(target=outlive_main).start()
    sys.excepthook = lambda kind, *_: print("hook", kind.__name__)
    if rank == 0:
        raise ValueError("plain")
    if rank == 1:
        sys.exit(7)
    if rank == 2:
        raise _NeedsTwo(1, 2)
    if rank in (3, 4):
        signal.raise_signal(signal.SIGINT if rank == 3 else signal.SIGTERM)
    return threading.Lock()


def test_ranks_end_like_programs() -> None:
    with launch(_end, 6) as ranks:
        raised, exited, unpicklable, interrupted, terminated, bad_value = ranks.wait(TIMEOUT)
    assert (raised.exit_code, raised.output) == (1, "hook ValueError\nthread\natexit\n")
    assert isinstance(raised.error, ValueError)
    assert 'raise ValueError("plain")' in raised.traceback
    assert (exited.exit_code, exited.error, exited.output) == (7, None, "thread\natexit\n")
    assert isinstance(unpicklable.error, UnpicklableError)
    assert "_NeedsTwo: 1 and 2" in str(unpicklable.error)
    assert isinstance(interrupted.error, KeyboardInterrupt)
    assert interrupted.exit_code == -signal.SIGINT
    assert (terminated.exit_code, terminated.output) == (-signal.SIGTERM, "")
    assert "pickle" in str(bad_value.error)


def _linger(rank: int, world_size: int, init_method: str) -> int | None:
    print(f"here is {rank}")
    if rank == 0:
        return os.posix_spawnp("sleep", ["sleep", str(TIMEOUT)], os.environ)
    if rank == 1:
        signal.raise_signal(signal.SIGSTOP)
    time.sleep(TIMEOUT)
    return None


def test_survivors_live_until_the_block_ends() -> None:
    with launch(_linger, 3) as ranks:
        (first,) = ranks.wait(TIMEOUT, [0])
        left = [psutil.Process(pid) for pid in (first.value, *ranks.pids[1:])]
        with pytest.raises(TimeoutError, match=r"(?s)ranks \[1, 2\] were still running.*here is 0"):
            ranks.wait(0.05)
        assert ranks.output(0) == "here is 0\n"
    assert not any(map(psutil.pid_exists, ranks.pids))
    assert all_gone(left)
    assert not ranks.folder.exists()


def _leave_a_child(*_: object) -> int:
    return os.posix_spawnp("sleep", ["sleep", str(TIMEOUT)], os.environ)


def test_a_process_group_keeps_its_id_until_it_is_killed() -> None:
    with launch(_leave_a_child, 1) as ranks:
        (outcome,) = ranks.wait(TIMEOUT)
        orphan = psutil.Process(outcome.value)
        orphan.kill()
        assert all_gone([orphan])
        server = psutil.Process(fork_server()._process.pid)
        (placeholder,) = [child for child in server.children() if os.getpgid(child.pid) == ranks.pids[0]]
    assert not placeholder.is_running()


def _sleep(*_: object) -> None:
    time.sleep(TIMEOUT)


def test_signals_reach_a_rank_only_while_it_runs() -> None:
    with launch(_sleep, 2) as ranks:
        first, second = ranks.processes
        first.send_signal(signal.SIGTERM)
        assert ranks.wait(TIMEOUT, [0])[0].exit_code == -signal.SIGTERM
        first.send_signal(signal.SIGKILL)  # `os.kill` would raise, and so end the server and its ranks.
        with pytest.raises(ValueError, match="1000 is not a signal"):
            second.send_signal(1000)
        second.send_signal(signal.SIGUSR1, to_main_thread=True)
        assert ranks.wait(TIMEOUT, [1])[0].exit_code == -signal.SIGUSR1
        second.kill()
        second.send_signal(signal.SIGKILL)
    second.send_signal(signal.SIGKILL)


_CALLER = """
import os, signal, sys, threading, time
from hangless.testing.processes._launch import launch, preload

def nothing(*_):
    return "colorsys" in sys.modules

def stay(rank, *_):
    if rank:
        signal.raise_signal(signal.SIGSTOP)
    time.sleep(60)

if __name__ == "__main__":
    preload("colorsys")
    starter = threading.Thread(target=lambda: launch(nothing, 1).close())
    starter.start()
    starter.join()  # The server must outlive the thread that started it.
    assert launch(nothing, 1).wait(60)[0].value
    ranks = launch(stay, 2)
    preload("no_such_module")
    try:
        launch(nothing, 1)
    except RuntimeError as error:
        assert "No module named 'no_such_module'" in str(error)
    assert not {"torch", "pytest"} & set(sys.modules)
    print(ranks.pids[1], flush=True)
    time.sleep(60)
"""


def test_killing_the_caller_leaves_nothing(tmp_path: Path) -> None:
    script = tmp_path / "caller.py"
    script.write_text(_CALLER)
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) as caller:
        try:
            stopped = psutil.Process(int(caller.stdout.readline()))
            deadline = time.monotonic() + TIMEOUT
            while stopped.status() != psutil.STATUS_STOPPED:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            family = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    assert len(family) == 3
    assert all_gone(family)
    assert list(tmp_path.iterdir()) == [script]
