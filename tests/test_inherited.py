"""A test sees the same signals, standard input and variables, whoever started pytest."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

STRAY_VARIABLES = {
    "HANGLESS_TIMEOUT": "1",
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "NCCL_DEBUG": "INFO",
    "GLOO_SOCKET_IFNAME": "nowhere0",
    "RANK": "3",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_PORT": "1",
    "COLUMNS": "20",
    "NO_COLOR": "1",
    "FORCE_COLOR": "1",
    "PYTHONWARNINGS": "always",
    "PYTHONUNBUFFERED": "1",
    "LC_ALL": "C",
}
NEEDED_VARIABLES = {"CI": "1", "PYTHONMALLOC": "malloc", "CUDA_VISIBLE_DEVICES": "0", "UBSAN_OPTIONS": ""}

# Becomes the command in its arguments, with signals ignored and blocked as `&` or `nohup` would leave them.
WITH_SIGNALS_OFF = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.execv(sys.argv[1], sys.argv[1:])
"""
PROBE = """
import json, os, signal, sys
seen = {
    "ignored": [number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "has_terminal": os.isatty(0),
    "variables": dict(os.environ),
}
json.dump(seen, sys.stdout)
"""
INNER_TEST = f"""
import signal, subprocess, sys

def test_it():
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with open("seen.json", "w") as seen:
        subprocess.run([sys.executable, "-S", "-c", {PROBE!r}], stdout=seen, check=True)
"""


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_a_process_that_a_test_starts_inherits_only_what_the_make_rules_need(tmp_path, capture):
    (tmp_path / "test_inner.py").write_text(INNER_TEST)
    search_path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    needed = NEEDED_VARIABLES | {"PYTHONPATH": search_path}
    env = os.environ | STRAY_VARIABLES | needed | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest_command = [sys.executable, "-m", "pytest", "-p", "conftest", "--capture", capture]
    command = [sys.executable, "-S", "-c", WITH_SIGNALS_OFF, *pytest_command]
    controller, terminal = pty.openpty()
    try:
        run = subprocess.run(
            command, cwd=tmp_path, env=env, stdin=terminal, capture_output=True, text=True, timeout=100
        )
    finally:
        os.close(controller)
        os.close(terminal)
    assert run.returncode == 0, run.stdout + run.stderr

    seen = json.loads((tmp_path / "seen.json").read_text())
    assert set(seen["ignored"]) == {signal.SIGPIPE, signal.SIGXFSZ}  # Every Python ignores these two.
    assert seen["blocked"] == []
    assert not seen["has_terminal"]
    assert not seen["variables"].keys() & {*STRAY_VARIABLES, "LINES"}
    assert {name: seen["variables"].get(name) for name in needed} == needed
