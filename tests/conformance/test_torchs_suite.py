"""Every test of PyTorch's own that passes on Gloo under another name passes on hangless."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(3600)

EXCEPTIONS = {}


def run_suite(backend, hosts="", names=()):
    env = os.environ | {"BACKEND": backend, "WORLD_SIZE": "3", "OMP_NUM_THREADS": "1"}
    program = "from conformance import torchs_suite; torchs_suite.main()"
    command = [sys.executable, "-c", program, hosts, *names]
    lines = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[1], text=True).splitlines()
    return dict(map(json.loads, lines))


@pytest.fixture(scope="module")
def passed_on_gloo():
    outcomes = run_suite("renamed")
    passed = [name for name, outcome in outcomes.items() if outcome == "passed"]
    skipped = list(outcomes.values()).count("skipped")
    print(f"\nGloo: {len(passed)} of {len(outcomes)} passed, {skipped} skipped")
    assert len(passed) > 60
    return passed


@pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
def test_what_passes_on_gloo_passes(passed_on_gloo, hosts):
    outcomes = run_suite("hangless", hosts, passed_on_gloo)
    failed = {name: outcome for name, outcome in outcomes.items() if outcome != "passed"}
    print(f"\nhangless: {len(outcomes) - len(failed)} of those {len(outcomes)} passed")
    unexpected = "\n\n".join(f"{name}\n{failed[name]}" for name in failed.keys() - EXCEPTIONS.keys())
    assert not unexpected, unexpected
    assert failed.keys() == EXCEPTIONS.keys() & outcomes.keys(), "an exception is no longer needed"
