"""Runs `recovery/scripts/faulty_training.py` under `hangless run`, and checks how it ends."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

from launched import LOOPBACK

SCRIPT = Path(__file__).parent / "recovery" / "scripts" / "faulty_training.py"
MOMENTS = ("step begins", "after forward", "after the optimizer", "snapshot", "restore", "set-up")


def random_faults(seed, count, ranks):
    """Faults for the script. The first comes inside the loop, so that all restarts are warm."""
    chosen = random.Random(seed)
    faults = [["kill", 0, "after forward", 2]]
    while len(faults) < count:
        kind = chosen.choices(["kill", "raise", "exit", "hang", "stop"], [5, 3, 1, 1, 1])[0]
        moments = [*MOMENTS, "any time", "any time"] if kind in ("kill", "stop") else MOMENTS
        # An exception in the set-up would make all later starts cold, and so the test slow.
        moment = chosen.choice([each for each in moments if (kind, each) != ("raise", "set-up")])
        faults.append([kind, chosen.randrange(ranks), moment, chosen.randrange(7)])
    return faults


def run_training(folder, *words, ranks=2, env=None, limit=200, **training):
    """Runs the script with as many restarts as it has faults."""
    restarts = len(training.get("faults", ()))
    command = [sys.executable, "-m", "hangless", "run", *LOOPBACK, f"--nproc-per-node={ranks}"]
    command += [f"--max-restarts={restarts}", *words, str(SCRIPT), json.dumps(training)]
    own = {"HANGLESS_DIR": str(folder / "jobs"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env = os.environ | own | (env or {})
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            _, errors = launcher.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # So that it ends its ranks.
            raise AssertionError(f"the job did not end:\n{launcher.communicate(timeout=40)[1]}") from None
    return subprocess.CompletedProcess(command, launcher.returncode, "", errors)


def results_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("result-*.json"))]


def check_same_bits(folder, *words, ranks=2, **named):
    """Checks that the job gets over all its faults, and ends with the bits of a run that has none."""
    ended = run_training(folder, *words, ranks=ranks, **named)
    assert ended.returncode == 0, ended.stderr
    results = results_in(folder)
    assert len(results) == ranks
    for result in results:
        assert result["digest"] == result["expected"], ended.stderr
        assert result["attempt"] == len(named["faults"]), ended.stderr
    assert "as a new run would" not in ended.stderr.partition("going on from step")[2], ended.stderr
    return ended, results
