"""Batch jobs on the tests' cluster. Their scripts are those of the manual."""

import json
import re
import shutil
import time
from dataclasses import dataclass

from doc_blocks import find
from published import Hook, events_in
from slurm_cluster import NODES, SCRIPTS

PAGE = "docs/how-to/run-under-slurm.md"
# The longest wait: for several jobs to import torch at once on a busy machine, or for Slurm's next look at
# the time limits, which comes every 30 s.
_LIMIT = 120
# Longer than the ranks take to end, so that Slurm kills a hook for which they do not wait.
_HOOK_SECONDS = 1.5


@dataclass(frozen=True)
class Style:
    """One of the four ways to start a job."""

    has_launcher: bool
    is_watched: bool

    def __str__(self):
        return f"{'run' if self.has_launcher else 'python'}-{'watch' if self.is_watched else 'takeover'}"

    def script(self, ranks_per_node):
        if self.has_launcher:
            script = find(PAGE, "hangless run").text
            script = edited(script, "--nproc-per-node 2", f"--nproc-per-node {ranks_per_node}")
            return edited(script, "hangless run", "hangless run --watch") if self.is_watched else script
        script = find(PAGE, "python train.py").text
        script = edited(script, "--ntasks-per-node=2", f"--ntasks-per-node={ranks_per_node}")
        return edited(script, "HANGLESS_TAKEOVER=gloo", "HANGLESS_WATCH=1") if self.is_watched else script


TASKS = [Style(False, is_watched) for is_watched in (False, True)]
LAUNCHERS = [Style(True, is_watched) for is_watched in (False, True)]
STYLES = TASKS + LAUNCHERS


def edited(script, old, new):
    assert script.count(old) == 1, f"{old!r} is not in the script once"
    return script.replace(old, new)


def without_snapshots(script):
    """A rank that saves its own has a handler for SIGTERM. Otherwise the signal has its default action."""
    return re.sub(r'export HANGLESS_SNAPSHOT_DIR=.*|--snapshot-dir "\S+"', "", script)


def submit(cluster, styles, ranks_per_node=1, change=lambda script: script, name="job", **variables):
    """One job in each style. They run at the same time."""
    return [
        Job(cluster, f"{name}-{style}", change(style.script(ranks_per_node)), ranks_per_node, **variables)
        for style in styles
    ]


class Job:
    """One submitted job of `scripts/train.py`, with a folder of its own and a hook that keeps its input."""

    def __init__(self, cluster, name, script, ranks_per_node, **variables):
        self.folder = cluster.home / name
        self.ranks = ranks_per_node * len(NODES)
        self.hook = Hook(self.folder, _HOOK_SECONDS)
        self._cluster = cluster
        self.folder.mkdir()
        shutil.copy(SCRIPTS / "train.py", self.folder)
        (self.folder / "job.sh").write_text(script)
        settings = [
            f"{key}={value}" for key, value in {"HANGLESS_ON_VERDICT": self.hook, **variables}.items()
        ]
        self.id = self.run("env", *settings, "sbatch", "--parsable", "job.sh").stdout.strip()

    def __str__(self):
        return f"{self.folder.name} printed:\n{self.output}"

    def run(self, *words, **named):
        """Runs a command in the job's folder, on a host that is none of its nodes."""
        return self._cluster.run(*words, folder=self.folder, **named)

    def until(self, condition):
        deadline = time.monotonic() + _LIMIT
        while not (result := condition()):
            assert time.monotonic() < deadline, f"the condition never held; {self}"
            time.sleep(0.1)
        return result

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", self.id).stdout)[1]

    @property
    def output(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def steps(self, rank):
        """The steps that the rank has begun, in all of the job's runs."""
        path = self.folder / f"steps-{rank}"
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    def await_training(self):
        def is_training():
            assert "srun: error" not in self.output, str(self)
            return all(len(self.steps(rank)) > 3 for rank in range(self.ranks))

        self.until(is_training)

    def order(self, rank, what):
        (self.folder / "draft").write_text(what)
        (self.folder / "draft").rename(self.folder / f"order-{rank}")

    def await_hang(self):
        """Returns once the job has warned of a wait, for which it needs a short HANGLESS_WARN_AFTER."""
        self.until(lambda: any("slow wait" in event["summary"] for event in self.events("warning")))

    def hurry(self):
        (self.folder / "hurry").touch()

    def await_end(self):
        """Returns the job's state, once Slurm has freed its nodes. No process of the job may be left."""
        self.until(lambda: self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING"))
        assert self.commands() == [], str(self)
        return self.field("JobState")

    def commands(self):
        """The command lines of the job's processes, on all nodes."""
        machines = (self._cluster.machines[node] for node in NODES)
        return [command for machine in machines for command in machine.commands(SLURM_JOB_ID=self.id)]

    def weights(self):
        return [(self.folder / f"weights-{rank}").read_text() for rank in range(self.ranks)]

    def events(self, kind=None):
        return events_in(self.folder / "hangless", kind=kind)

    def explain(self, path=None):
        """The JSON of `hangless explain` on a job that had a fault, by default from its output file."""
        ended = self.run("hangless", "explain", "--json", path or f"slurm-{self.id}.out", check=False)
        assert ended.returncode == 1, f"{ended.stderr}\n{self}"
        return json.loads(ended.stdout)

    def assert_verdict(self, cause, rank, points_to=None):
        """The job must have told one story: in one event, to one hook, in its report and in its output."""
        events = self.events("verdict")
        node = NODES[rank * len(NODES) // self.ranks]
        facts = [(each["cause"], each["culprits"], each["hosts"], each["points_to"]) for each in events]
        assert facts == [(cause, [rank], [node], points_to)], str(self)
        [event] = events
        assert (event["scheduler"], event["scheduler_job_id"]) == ("slurm", self.id)
        assert self.hook.runs == events, str(self)
        assert event["summary"] in self.output, str(self)
        report = re.search(r"Report: (\S+)", self.output)[1]
        for found in (self.explain(report), self.explain()):
            assert (found["cause"], found["culprits"]) == (cause, [rank]), str(self)
            assert found["points_to"] in (points_to, None), str(self)
        return event

    def assert_stopped(self, reason, points_to):
        """The job must have blamed nobody, and its output must show why Slurm ended it."""
        assert (self.events("verdict"), self.hook.runs) == ([], []), str(self)
        assert not any(event["points_to"] for event in self.events()), str(self)
        assert not list(self.folder.glob("hangless/*/report.json")), str(self)
        found = self.explain()
        facts = found["cause"], found["culprits"], found["hosts"], found["points_to"]
        assert facts == ("aborted", [], [], points_to), str(self)
        assert reason in found["message"].partition("\n")[0]
