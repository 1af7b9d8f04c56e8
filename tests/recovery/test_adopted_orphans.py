"""A launcher that forks spare ranks also adopts whatever is orphaned just then. It leaves no zombie."""

import os
import subprocess
import sys

from waiting import LIMIT

# It adopts orphans all the time, so that the test need not hit the moment of a fork.
LAUNCHER = """
from hangless.cli._app import main
from hangless.system.forks._prctl import adopting_orphans
with adopting_orphans():
    main()
"""
LEAVES_AN_ORPHAN = """
import os, subprocess
import psutil, torch
from waiting import until
import hangless

for step in hangless.steps(1, model=torch.nn.Linear(1, 1)):
    started = subprocess.check_output(["sh", "-c", "sleep 600 >/dev/null & echo $!"])
    orphan = psutil.Process(int(started))
    parent = orphan.ppid()
    orphan.kill()
    assert parent == os.getppid()
    until(lambda: not orphan.is_running())  # To psutil, a zombie still runs.
"""


def test_an_adopted_orphan_is_reaped_while_the_job_runs(tmp_path):
    (tmp_path / "train.py").write_text(LEAVES_AN_ORPHAN)
    ended = subprocess.run(
        [sys.executable, "-c", LAUNCHER, "run", "--standalone", "train.py"],
        cwd=tmp_path,
        env=os.environ | {"HANGLESS_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=3 * LIMIT,
    )
    assert ended.returncode == 0, ended.stderr
