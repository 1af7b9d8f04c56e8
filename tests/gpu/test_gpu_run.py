"""The plugin and the lists of `make test-gpu`, tried on made-up tests. These need no GPU."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import run_order
from waiting import LIMIT, until

HERE = Path(__file__).parent


def pytest_command(folder, files, workers, seconds=LIMIT):
    """Writes the files, and returns the arguments for a `subprocess` call that tests them."""
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "run_plugin", "-p", "xdist", "test_all.py"]
    command += [f"--numprocesses={workers}", "--maxschedchunk=1"]
    # Otherwise it would delete the temporary folders of earlier runs as it ends, which can take minutes.
    command += ["--basetemp=temp"]
    command += [f"--run-start={time.time()}", f"--run-deadline={time.time() + seconds}"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), env.get("PYTHONPATH")]))
    return {"args": command, "cwd": folder, "env": env, "text": True, "stdout": subprocess.PIPE}


def test_tests_run_in_the_order_of_the_modules_that_define_them(tmp_path):
    first, second = run_order.MODULES[:2]
    files = {
        first: f"def {run_order.ALONE[0]}(): pass\ndef test_first(): pass",
        second: "def test_second(): pass",
        "test_all": f"def test_unlisted(): pass\nfrom {second} import *\nfrom {first} import *",
    }
    ended = subprocess.run(**pytest_command(tmp_path, files, workers=0), timeout=LIMIT)
    expected = ["test_first", "test_second", "test_unlisted", run_order.ALONE[0]]
    assert re.findall(r"passed in \d+ s: (\w+)", ended.stdout) == expected
    assert ended.returncode == 0 and "4 passed" in ended.stdout.splitlines()


BESIDE_ANOTHER = f"""
import os, pathlib, time

def test_ends_once_the_other_has_begun():
    while not os.path.exists("begun"):
        time.sleep(0.01)

def test_is_slow():
    pathlib.Path("begun").touch()
    time.sleep(1)
    pathlib.Path("finished").touch()

def {run_order.ALONE[0]}(): assert os.path.exists("finished")
"""


def test_a_test_that_runs_alone_waits_for_the_other_workers(tmp_path):
    # With fewer than two tests for each worker, xdist deals them out in turn.
    ended = subprocess.run(**pytest_command(tmp_path, {"test_all": BESIDE_ANOTHER}, workers=2), timeout=LIMIT)
    assert ended.returncode == 0 and "3 passed" in ended.stdout.splitlines(), ended.stdout


OUTLASTS_THE_DEADLINE = """
import os, pathlib, time, pytest

def test_fails(): assert 6 * 7 == 41, "a wrong product"
def test_is_skipped(): pytest.skip("no such library")

def test_hangs():
    pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(600)

def test_comes_too_late(): pass
"""


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failure_is_printed_at_once_and_the_deadline_ends_the_run(tmp_path):
    pid = tmp_path / "pid"
    files = {"test_all": OUTLASTS_THE_DEADLINE}
    with subprocess.Popen(**pytest_command(tmp_path, files, workers=1, seconds=10)) as run:
        worker = psutil.Process(int(until(lambda: pid.exists() and pid.read_text())))
        assert any("a wrong product" in line for line in run.stdout)
        assert run.poll() is None
        rest = run.stdout.read()
    assert run.returncode == 1
    assert rest.splitlines()[-5:] == [
        "skipped test_is_skipped: Skipped: no such library",
        "NOT RUN test_comes_too_late",
        "CUT OFF test_hangs",
        "FAILED test_fails: AssertionError: a wrong product",
        "1 failed, 1 skipped, 1 cut off, 1 not run",
    ]
    until(lambda: is_gone(worker))


def test_each_test_that_runs_alone_exists():
    files = [*HERE.glob("test_*.py"), *(HERE.parent / "group" / "cuda").glob("test_*.py")]
    defined = {name for file in files for name in re.findall(r"^def (test_\w+)", file.read_text(), re.M)}
    assert set(run_order.ALONE) <= defined
