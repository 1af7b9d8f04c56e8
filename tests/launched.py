"""Runs `hangless run` on a script."""

import os
import subprocess
import sys
from pathlib import Path

from command_line import run_forked

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# Ranks that are forked from the launcher need not import torch, but no `sys.excepthook` sees their end.
FORKED = ("--start-method=fork", "--run-path")


def hangless_run(folder, *words, ranks=2, installed=False, **durations):
    """Runs it in `folder`. Unless `FORKED` is among the words, the ranks are new interpreters.

    The launcher is one too with `installed`. Otherwise it is forked, and takes the supervisor's `durations`.
    """
    words = ["run", *LOOPBACK, f"--nproc-per-node={ranks}", *words]
    env = {"HANGLESS_DIR": str(folder / "jobs"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if installed:
        command = [Path(sys.executable).with_name("hangless"), *words]
        return subprocess.run(
            command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=100
        )
    constants = {f"hangless.cli.run._supervisor.{name}": value for name, value in durations.items()}
    return run_forked(folder, words, env, constants)
