"""Takes the output of `hangless status --prometheus`, and runs Prometheus's own checks."""

import os
import shutil
import subprocess
import tempfile
from datetime import datetime, timedelta, timezone
from importlib.resources import files

import pytest
from command_line import invoke
from prometheus_client.parser import text_string_to_metric_families
from waiting import LIMIT

from hangless.cli.status import _jobs
from hangless.record._events import FORMAT, VERSION, Event, EventKind

RULES = files("hangless.cli.status") / "alerts.yml"


def promtool(*words, **named):
    """Runs it, and fails if it has any complaint. A test calls this last, since it may skip."""
    require_promtool()
    command = ["promtool", *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT, **named)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require_promtool():
    if not shutil.which("promtool"):
        (pytest.fail if os.getenv("CI") else pytest.skip)("promtool, of the package prometheus, is missing")


class Scrape:
    """One output of the command."""

    def __init__(self, text, warnings=""):
        self.text = text
        self.warnings = warnings
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}
        assert len(series) == len(self.samples), text  # Prometheus refuses a second copy of a series.

    @property
    def names(self):
        """All metrics, including those that have no series now."""
        return {family.name + "_total" * (family.type == "counter") for family in self.families}

    def all(self, name):
        return [sample for sample in self.samples if sample.name == f"hangless_{name}"]

    def __getitem__(self, name):
        """The value of a metric that has one series."""
        [sample] = self.all(name)
        return sample.value

    def check(self):
        promtool("check", "metrics", input=self.text)


class Host:
    """A host on which the command sees only this test's jobs and events."""

    def __init__(self, jobs, monkeypatch):
        self.pids = []
        """The ranks that the command sees. It also sees the monitors of `jobs`."""
        self.root = jobs.folder.with_name("own")
        """The command's own HANGLESS_DIR."""
        self._temporary = jobs.folder.with_name("tmp")
        self._temporary.mkdir()
        self.default_root = self._temporary / f"hangless-{os.getuid()}"
        monkeypatch.setattr(_jobs, "own_processes", lambda: self.pids + [m.pid for m in jobs.monitors()])

    def invoke(self, *words):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(self._temporary))
            return invoke("status", "--prometheus", *words, HANGLESS_DIR=str(self.root))

    def scrape(self, *words):
        result = self.invoke(*words)
        assert result.exit_code == 0, result.output
        return Scrape(result.stdout, result.stderr)


def event(kind=EventKind.VERDICT, age=0, **fields):
    time = datetime.now(timezone.utc) - timedelta(seconds=age)
    return Event(FORMAT, VERSION, os.urandom(8).hex(), time, kind, "job", "node0", "", "", **fields)
