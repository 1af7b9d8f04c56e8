"""Runs one of the scripts on two ranks."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
LOCAL = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launch(launcher, script, folder, *arguments, **variables):
    env = os.environ | {"HANGLESS_DIR": str(folder), "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", *launcher, *LOCAL, SCRIPTS / f"{script}.py", *arguments]
    return subprocess.run(
        command, cwd=folder, env=env | variables, capture_output=True, text=True, timeout=280
    )
