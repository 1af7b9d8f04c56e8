"""Reads what a job has published, and has a hook that keeps what it is given. It needs no torch."""

import json
import shlex
import sys

from hangless.telemetry._files import event_files

ECC_ERROR = "CUDA error: uncorrectable ECC error encountered"
_KEEP_INPUT = """
import sys, time
event = sys.stdin.read()
time.sleep(float(sys.argv[2]))
with open(sys.argv[1], "a") as file:
    file.write(event)
"""


def events_in(*roots, kind=None):
    """The events of these roots as JSON objects, oldest first."""
    files = [path for root in roots if root.exists() for path in event_files(root)]
    events = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    return sorted((each for each in events if kind in (None, each["kind"])), key=lambda each: each["time"])


def facts(event):
    return event["kind"], event["cause"], event["culprits"], event["points_to"]


def besides_events(root):
    """What is left in a root, apart from its event files."""
    return sorted(set(root.iterdir()) - set(event_files(root))) if root.exists() else []


def check_only_logged_events_are_left(root, output):
    """For a healthy job: it leaves no folder, and no event but those of the warnings that it has printed."""
    assert besides_events(root) == []
    assert [
        each for each in events_in(root) if each["kind"] == "verdict" or each["summary"] not in output
    ] == []


class Hook:
    """An `on_verdict` command that takes `seconds`, and then adds its input to a file."""

    def __init__(self, folder, seconds=0):
        self._file = folder / "hook.jsonl"
        self.words = [sys.executable, "-S", "-c", _KEEP_INPUT, str(self._file), str(seconds)]

    def __str__(self):
        return shlex.join(self.words)

    @property
    def runs(self):
        """The input of each run that has finished."""
        return (
            [json.loads(line) for line in self._file.read_text().splitlines()] if self._file.exists() else []
        )
