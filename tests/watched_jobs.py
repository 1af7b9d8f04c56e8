"""Runs a scenario on stock Gloo under watch, and reads the verdict, which no rank raises."""

import contextlib
import os
from datetime import timedelta

import torch.distributed as dist
from jobs import LIMIT, LONG, monitors_of
from waiting import until

from hangless.compat._test_state import set_stock_timeout
from hangless.rank._job import running_jobs
from hangless.record._report import FILE_NAME, read_report
from hangless.testing.processes._launch import preload


def _main(rank, world_size, init_method, scenario, args):
    dist.init_process_group("gloo", init_method, timedelta(seconds=LONG), world_size, rank)
    dist.barrier()
    result = scenario(rank, *args)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


class WatchedJobs:
    """Starts watched jobs whose ranks each call `scenario(rank, *args)` with the default group ready.

    With `init=False` the scenario gets `(rank, world_size, init_method, *args)` and makes its own.
    """

    def __init__(self, jobs):
        self.jobs = jobs
        self.folder = jobs.folder
        self.ranks = None

    def start(self, scenario, size, *args, init=True, **settings):
        preload(__name__, scenario.__module__, "hangless.c10d._watching")
        program = (_main, size, scenario, args) if init else (scenario, size, *args)
        self.ranks = self.jobs.start(*program, timeout=None, **{"watch": 1, **settings})
        return self.ranks

    def succeed(self, scenario, size, *args, may_log=False, **settings):
        """The values of a job that must end well, print nothing and leave nothing."""
        outcomes = self.start(scenario, size, *args, **settings).wait(LIMIT)
        output = self.jobs.output()
        assert [outcome.exit_code for outcome in outcomes] == [0] * size, output
        assert may_log or output == ""
        assert not self.reports(), output
        return [outcome.value for outcome in outcomes]

    def reports(self):
        return [read_report(path) for path in sorted(self.folder.glob(f"**/{FILE_NAME}"))]

    def verdict(self, cause, culprits):
        """Waits for the running job's report, checks its verdict, and returns the message."""
        with contextlib.suppress(TimeoutError, AssertionError):
            until(self.reports)
        assert self.reports(), self.jobs.output_so_far()
        for report in self.reports():
            verdict = report.verdict
            assert (verdict.cause, verdict.culprits) == (cause, culprits), verdict.message
        return verdict.message

    def fail(self, cause, culprits, scenario, size, *args, **settings):
        self.start(scenario, size, *args, **settings)
        return self.verdict(cause, culprits)

    def await_output(self, text):
        with contextlib.suppress(TimeoutError, AssertionError):
            until(lambda: text in self.jobs.output_so_far())
        assert text in self.jobs.output_so_far()
        return self.jobs.output_so_far()


def set_timeout(seconds, group=None):
    """Shortens a stock group's timeout, once all ranks are there."""
    dist.barrier(group)
    set_stock_timeout(group or dist.group.WORLD, timedelta(seconds=seconds))


def own_monitor():
    """In a rank: waits until its monitor answers, and on several hosts until that knows of the others."""
    job = running_jobs()[0]
    client = job.watchdog._monitor

    def find():
        found = monitors_of(job.context.info.name)
        has_hosts = not os.environ.get("HANGLESS_HOST_ID") or client._is_monitor_listening
        return len(found) == 1 and client.socket and client._answer_due is None and has_hosts and found[0]

    return until(find)
