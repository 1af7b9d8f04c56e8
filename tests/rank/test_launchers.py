"""Unchanged scripts, in interpreters of their own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from published import besides_events

from hangless.record._report import read_report

SCRIPT = Path(__file__).parent / "scripts" / "plain_script.py"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def python(folder, *arguments, **variables):
    """Reads to the end of the output, which the monitor holds open until it leaves."""
    env = {**os.environ, "HANGLESS_DIR": str(folder), "OMP_NUM_THREADS": "1", **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def reported(folder):
    [path] = folder.glob("*/report.json")
    verdict = read_report(path).verdict
    return verdict.cause, verdict.culprits


@pytest.mark.integration
def test_torchrun_restarts_a_failed_job_as_a_new_one(tmp_path):
    run = python(tmp_path, *TORCHRUN, *RENDEZVOUS, "--max-restarts=1", SCRIPT, "env", "restart")
    assert run.returncode == 0, run.stderr
    assert sorted(run.stdout.splitlines()) == ["rank 0 has 3"] * 2 + ["rank 1 has 3"] * 2
    assert reported(tmp_path) == ("died", (1,))
    assert len(besides_events(tmp_path)) == 1


def test_the_verdict_is_printed_although_torchrun_kills_the_survivor_first(tmp_path):
    run = python(tmp_path, *TORCHRUN, *RENDEZVOUS, SCRIPT, "env", "kill")
    assert run.returncode != 0
    assert "hangless monitor: rank 1 died" in run.stderr
    assert reported(tmp_path) == ("died", (1,))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_mp_spawn_runs_silently(tmp_path, method):
    run = python(tmp_path / "jobs", SCRIPT, method, "none", free_address())
    assert (run.returncode, sorted(run.stdout.splitlines())) == (0, ["rank 0 has 3", "rank 1 has 3"])
    assert "hangless" not in run.stderr
    assert not list((tmp_path / "jobs").iterdir())


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [("spawn", "raise", "raised"), ("fork", "raise", "raised"), ("fork", "kill", "died")],
)
def test_the_verdict_reaches_the_user_under_mp_spawn(tmp_path, method, fault, cause):
    run = python(tmp_path, SCRIPT, method, fault, f"file://{tmp_path}/store")
    assert f"hangless monitor: rank 1 {cause}" in run.stderr
    assert reported(tmp_path) == (cause, (1,))


@pytest.mark.integration
def test_importing_torch_loads_next_to_nothing_and_changes_no_stock_group(tmp_path):
    program = """
import sys, torch, torch.distributed as dist
print(sorted(name for name in sys.modules if name.startswith(("hangless", "msgspec"))))
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.monitored_barrier() if torch.__version__ >= "2.14" else dist.barrier()
print(dist.group.WORLD.name())
"""
    run = python(tmp_path, "-c", program, GLOO_SOCKET_IFNAME="lo")
    loaded = [
        "hangless",
        "hangless.c10d",
        "hangless.c10d._autoload",
        "hangless.compat",
        "hangless.compat._patches",
    ]
    assert run.stdout.splitlines() == [str(loaded), "gloo"], run.stderr


def test_a_failure_to_register_does_not_break_the_import(monkeypatch):
    import torch.distributed as dist

    from hangless.c10d._autoload import register

    monkeypatch.setattr(dist.Backend, "_plugins", None)
    with pytest.warns(UserWarning, match="could not register"):
        register()
