"""Runs the files in scenarios/ under a pytest of their own, and reads back what it reported."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

TIMEOUT = 100  # Seconds until a run that hangs fails its test.
BACKENDS = ["gloo", "hangless"]
_SCENARIOS = Path(__file__).parent / "scenarios"


@dataclass
class Phase:
    """What pytest reported for the setup, call or teardown of one scenario."""

    outcome: str
    text: str
    sections: dict[str, str]
    seconds: float


@dataclass
class Run:
    """A finished run of scenarios, and the files that `scenarios/recorder.py` wrote in it."""

    folder: Path
    exit_code: int
    output: str

    def phase(self, name: str, when: str = "call") -> Phase:
        (found,) = [fields for key, fields in self.reports() if key == [name, when]]
        return Phase(**found)

    def reports(self) -> list[tuple[list[str], dict]]:
        return [json.loads(line) for line in (self.folder / "reports").read_text().splitlines()]

    def notes(self) -> list[str]:
        """The lines that the ranks wrote through the `note` fixture."""
        return (self.folder / "notes").read_text().splitlines()


def start(folder: Path, *args: str, backend: str = "gloo") -> subprocess.Popen[str]:
    """Copy the scenarios to `folder`, and start Python there with `args`."""
    shutil.copytree(_SCENARIOS, folder, dirs_exist_ok=True)
    (folder / "recorder.py").rename(folder / "conftest.py")
    (folder / "pytest.ini").write_text("[pytest]\nhangless_preload = colorsys\nfilterwarnings = error\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment.update(SCENARIO_BACKEND=backend)
    command = [sys.executable, *args]
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run(folder: Path, *args: str, backend: str = "gloo") -> Run:
    """Like `start`, but wait for the end."""
    with start(folder, *args, backend=backend) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT)
        finally:
            process.kill()
    return Run(folder, process.returncode, output)


def run_pytest(folder: Path, *args: str, backend: str = "gloo") -> Run:
    return run(folder, "-m", "pytest", f"--basetemp={folder / 'temp'}", *args, backend=backend)


def all_gone(processes: list[psutil.Process], timeout: float = 10) -> bool:
    """Whether all the processes end in time.

    Zombies count as gone: in a container, nobody may reap an orphan.
    """

    def lives(process: psutil.Process) -> bool:
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + timeout
    while any(map(lives, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not any(map(lives, processes))
