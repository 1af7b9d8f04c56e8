"""Runs the commands: in this process, which keeps its fork server warm, or in one of their own."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from hangless.cli._app import app

LIMIT = 90
COMMAND = [sys.executable, "-m", "hangless"]


def invoke(*words, **env):
    return CliRunner().invoke(app, list(map(str, words)), env=env, catch_exceptions=False)


def invoke_json(*words, status, **env):
    result = invoke(*words, "--json", **env)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def run(*words, **env):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=LIMIT)
