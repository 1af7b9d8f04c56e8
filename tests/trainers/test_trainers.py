"""Unchanged Lightning, accelerate and transformers scripts under `hangless run`, beside torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.parametrize("library", ["accelerate", "lightning", "transformers"]),
]
LOCAL = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launch(launcher, library, folder, *arguments):
    script = Path(__file__).with_name("scripts") / f"with_{library}.py"
    env = os.environ | {"HANGLESS_DIR": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *launcher, *LOCAL, script, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=280)


def results(finished):
    return [line.split()[1:] for line in finished.stdout.splitlines() if line.startswith("result ")]


def test_it_trains_to_the_same_weights(library, tmp_path):
    # Its exit status is not looked at: stock Gloo at times aborts as the interpreter ends.
    [(backend, kind, weights), *_] = results(launch(["torch.distributed.run"], library, tmp_path))
    assert kind == "ProcessGroup"
    ours = launch(["hangless", "run"], library, tmp_path)
    assert ours.returncode == 0, ours.stderr
    assert [(name, kind, float(own)) for name, kind, own in results(ours)] == [
        (backend, "ProcessGroupHangless", pytest.approx(float(weights), rel=1e-6))
    ] * 2


def test_a_failure_ends_with_its_verdict(library, tmp_path):
    finished = launch(["hangless", "run"], library, tmp_path, "fail")
    assert finished.returncode == 1
    last_words = finished.stderr[finished.stderr.rindex("hangless: rank") :]
    assert last_words.startswith("hangless: rank 1 raised KeyError"), finished.stderr
    assert "Traceback" not in last_words
