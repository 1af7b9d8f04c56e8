"""Runs the commands: in this process, which keeps its fork server warm, or in one of their own."""

import functools
import json
import os
import subprocess
import sys
import time
from unittest import mock

from quick_exit import quick_exit
from typer.testing import CliRunner

from hangless.cli._app import app, main
from hangless.record._run_folder import RunFolder
from hangless.testing.processes._launch import launch

LIMIT = 90
COMMAND = [sys.executable, "-m", "hangless"]


def invoke(*words, **env):
    """Run a command in this process, with these variables added."""
    return CliRunner().invoke(app, list(map(str, words)), env=env, catch_exceptions=False)


def invoke_json(*words, status, **env):
    """Run a command with `--json` in this process, check its exit status, and return the object."""
    result = invoke(*words, "--json", **env)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def run(*words, **env):
    """Run a command in a new interpreter, for tests of its start-up, its imports or its real streams."""
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=LIMIT)


def _await_other_ranks(launcher):
    """Keeps a forked rank from the store until all are forked.

    The launcher's store looks up each client's name. A rank forked just then inherits glibc's lock, held.
    """
    folder = RunFolder.inherited()
    while folder and os.getppid() == launcher and not folder.launched():
        time.sleep(0.005)


def _run_main(rank, world_size, init_method, folder, words, constants):
    os.chdir(folder)
    for fd, name in ((1, "stdout"), (2, "stderr")):
        with open(name, "wb") as file:
            os.dup2(file.fileno(), fd)
    for name, value in constants.items():
        mock.patch(name, value).start()
    sys.argv = ["hangless", *words]
    os.register_at_fork(after_in_child=functools.partial(_await_other_ranks, os.getpid()))
    with quick_exit():
        main()


def run_forked(folder, words, env, constants):
    """Like `run`, but in `folder` and in a process from the fork server, which has torch loaded already.

    `constants` gives new values for dotted names, such as durations that the test would only wait for.
    """
    with launch(_run_main, 1, folder, words, constants, env=env) as command:
        [outcome] = command.wait(LIMIT)
    stdout, stderr = ((folder / name).read_text() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(words, outcome.exit_code, stdout, stderr)
