"""The metrics' names, labels and help. Users' rules and dashboards hold these, so none may go or change.

Only this module imports `prometheus_client`, which is optional. docs/reference/metrics.md describes each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hangless.cli.status._jobs import RunningJob
from hangless.cli.status.metrics._running import NO_STRAGGLER, JobFigures
from hangless.diagnosis.model._job_index import is_blameless
from hangless.record._events import Event, EventKind
from hangless.record._frames import sanitize
from hangless.record._verdict import Verdict

# Prometheus sets `job` and `instance` itself, and many sites give their hosts a `name` or a `role`.
_JOB_LABELS = ("user", "job_name", "job_role")
_FIGURES: tuple[tuple[str, str, Callable[[JobFigures], float | None]], ...] = (
    (
        "hangless_job_collectives_total",
        "Collectives that the job's first rank on this host has completed, in all its groups.",
        lambda job: job.collectives,
    ),
    (
        "hangless_job_quiet_seconds",
        "Time since a call last began or ended on any rank.",
        lambda job: job.quiet_for,
    ),
    (
        "hangless_job_longest_wait_seconds",
        "The longest time for which a rank is now waiting in a call that has not moved.",
        lambda job: job.longest_wait,
    ),
    (
        "hangless_job_grace_seconds",
        "Time that is left of the longest open hangless.grace section.",
        lambda job: job.grace_left,
    ),
    (
        "hangless_job_straggler_rank",
        f"The rank that keeps holding up the others, or {NO_STRAGGLER}.",
        lambda job: job.straggler,
    ),
    (
        "hangless_job_straggler_cost_ratio",
        "The share of their time that other ranks have lately waited for the straggler.",
        lambda job: job.straggler_share,
    ),
)


@dataclass(eq=False)  # A registry needs its hash.
class Metrics(Collector):
    """What one run of the command has found.

    Every series has the label `user`, since node_exporter refuses a series that two users' files both hold.
    """

    user: str
    now: float
    jobs: list[RunningJob]
    figures: dict[str, JobFigures]
    """By name, for those of `jobs` that were measured."""
    events: list[Event]
    problems: int

    def as_text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_jobs()
        yield from self._of_events()
        yield self._gauge("hangless_read_problems", "Jobs and files not read in full.", self.problems)
        yield self._gauge("hangless_collected_timestamp_seconds", "When these metrics were taken.", self.now)

    def _of_jobs(self) -> Iterator[Metric]:
        ranks = GaugeMetricFamily(
            "hangless_job_local_ranks",
            "The ranks on this host that are still in the job.",
            labels=_JOB_LABELS,
        )
        for job in self.jobs:
            ranks.add_metric(self._labels(job.name, job.role), len(job.pids))
        yield ranks
        for name, help_text, figure in _FIGURES:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, help_text, labels=_JOB_LABELS)
            for job in self.jobs:
                if job.name in self.figures and (value := figure(self.figures[job.name])) is not None:
                    family.add_metric(self._labels(job.name, job.role), value)
            yield family

    def _of_events(self) -> Iterator[Metric]:
        """No counters: they would fall when files are pruned, and show no increase for their first event."""
        verdicts = sorted(filter(_is_failure, self.events), key=lambda event: event.time)
        last = GaugeMetricFamily(
            "hangless_last_verdict_timestamp_seconds",
            "When the last verdict of this kind was given, if that was in the last hour.",
            labels=("user", "cause", "points_to"),
        )
        latest = {(str(event.cause or ""), str(event.points_to or "unknown")): event for event in verdicts}
        for labels, event in sorted(latest.items()):
            last.add_metric(self._labels(*labels), event.time.timestamp())
        yield last
        yield self._gauge("hangless_recent_verdicts", "Verdicts in the last hour.", len(verdicts))
        restarts = sum(event.kind is EventKind.RESTART for event in self.events)
        yield self._gauge("hangless_recent_restarts", "Restarts by hangless run in the last hour.", restarts)

    def _gauge(self, name: str, help_text: str, value: float) -> Metric:
        family = GaugeMetricFamily(name, help_text, labels=["user"])
        family.add_metric(self._labels(), value)
        return family

    def _labels(self, *values: str) -> list[str]:
        """The user and these values. The library escapes them, but cannot encode bytes that are not UTF-8."""
        return [sanitize(value) for value in (self.user, *values)]


def _is_failure(event: Event) -> bool:
    """Whether it is a verdict, other than one that only says that the whole job was told to stop."""
    if event.kind is not EventKind.VERDICT:
        return False
    return event.cause is None or not is_blameless(Verdict(event.cause, event.culprits, event.message))
