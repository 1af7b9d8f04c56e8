"""Runs `hangless explain` in this process."""

import json

from typer.testing import CliRunner

from hangless.cli._app import app


def invoke(*words, input=None):
    return CliRunner().invoke(app, ["explain", *map(str, words)], input=input, catch_exceptions=False)


def explain(*words, input=None):
    """The command's JSON output. It must not refuse, and its exit status must match its verdict."""
    result = invoke(*words, "--json", input=input)
    assert result.exit_code < 2, result.stderr
    found = json.loads(result.stdout)
    assert result.exit_code == (found["cause"] is not None)
    return found


def verdict(*words, input=None):
    """The cause, the culprits and the certainty."""
    found = explain(*words, input=input)
    return found["cause"], found["culprits"], found["certainty"]


def refusal(*words):
    """What the command says when it refuses its input, which it must."""
    result = invoke(*words)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr
