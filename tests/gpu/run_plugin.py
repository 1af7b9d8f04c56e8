"""The pytest plugin of `make test-gpu`, whose run may be cut off and is too rare to repeat.

- It sorts the tests as `run_order.py` says.
- It prints each result at once, and a failure with its details.
- At the deadline it names the tests that have no result, and ends the run as failed.
- A skipped test has shown nothing, so it is listed with its reason.
"""

import contextlib
import fcntl
import os
import sys
import threading
import time
from collections import Counter, defaultdict

import psutil
import pytest
import run_order


def pytest_addoption(parser):
    parser.addoption("--run-start", type=float, required=True, help="in seconds since the epoch")
    parser.addoption("--run-deadline", type=float, required=True, help="in seconds since the epoch")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # Pytest's own output would come at the end, and repeat ours.
    config.option.verbose = -2
    config.option.no_summary = True
    if config.option.tbstyle == "auto":
        config.option.tbstyle = "short"
    config.addinivalue_line("filterwarnings", "ignore")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress(config.option.run_start, config.option.run_deadline))


def _runs_alone(item):
    return item.originalname in run_order.ALONE


def _place(item):
    module = item.function.__module__.rpartition(".")[2]  # Where it is defined, whichever file imports it.
    modules = (*run_order.MODULES, module)
    return _runs_alone(item), modules.index(module)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_place)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Keeps the other workers off the GPU during a test that runs alone.

    This wrapper is the outermost, so the wait does not count towards the test's time limit.
    """
    with open(__file__) as file:  # Any file that all workers know serves as the lock.
        fcntl.flock(file, fcntl.LOCK_EX if _runs_alone(item) else fcntl.LOCK_SH)
        return (yield)


def _short(test):
    return test.rpartition("::")[2]


class Progress:
    """Prints the results, and enforces the deadline. It lives in the process that directs the workers."""

    def __init__(self, start, deadline):
        self._start = start
        # A copy, because a test that runs in this process captures the original.
        self._output = os.fdopen(os.dup(sys.__stdout__.fileno()), "w")
        self._lock = threading.Lock()  # Guards the output and the fields below against the timer.
        self._tests = []
        self._begun = set()
        self._outcomes = {}
        self._seconds = defaultdict(float)
        self._reasons = {}
        self._timer = threading.Timer(deadline - time.time(), self._end_at_deadline)
        self._timer.daemon = True

    def pytest_sessionstart(self):
        self._timer.start()

    def pytest_collection_finish(self, session):
        self._tests = [item.nodeid for item in session.items]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._tests = list(ids)

    def pytest_collectreport(self, report):
        if report.failed:
            with self._lock:
                self._record(report.nodeid, "FAILED", "it could not be collected", report.longreprtext)

    def pytest_report_teststatus(self):
        """Leaves out pytest's dot for each test."""
        return "", "", ""

    def pytest_runtest_logstart(self, nodeid):
        with self._lock:
            self._begun.add(nodeid)

    def pytest_runtest_logreport(self, report):
        test = report.nodeid
        with self._lock:
            self._seconds[test] += report.duration
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                reason = crash.message if crash else report.longreprtext
                self._record(test, "FAILED", reason, report.longreprtext)
            elif report.skipped:
                self._record(test, "skipped", getattr(report, "wasxfail", None) or report.longrepr[-1])
            elif report.when == "teardown" and test not in self._outcomes:
                self._record(test, "passed")

    def pytest_unconfigure(self):
        self._timer.cancel()
        with self._lock:
            self._summarize()

    def _print(self, text):
        print(text, file=self._output, flush=True)

    def _record(self, test, outcome, reason="", details=""):
        self._outcomes[test] = outcome
        self._reasons.setdefault(test, str(reason).strip().partition("\n")[0][:200])
        self._print(
            f"{time.time() - self._start:4.0f} s  {outcome} in {self._seconds[test]:.0f} s: {_short(test)}"
        )
        if details:
            self._print(f"{details}\n")

    def _summarize(self):
        outcomes = dict(self._outcomes)
        for test in self._tests:
            outcomes.setdefault(test, "CUT OFF" if test in self._begun else "NOT RUN")
        # The failures come last, where the end of a long log still shows them.
        for wanted in ("skipped", "NOT RUN", "CUT OFF", "FAILED"):
            for test in (test for test, outcome in outcomes.items() if outcome == wanted):
                reason = self._reasons.get(test)
                self._print(f"{wanted} {_short(test)}{f': {reason}' if reason else ''}")
        counts = Counter(outcomes.values())
        self._print(
            ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items()) or "no tests"
        )

    def _end_at_deadline(self):
        with self._lock:  # It is kept, so that the workers' deaths are not printed as failures.
            self._print(f"{time.time() - self._start:4.0f} s  the deadline has come")
            self._summarize()
            # Each worker's fork server ends with it, and the ranks end with their server.
            for worker in psutil.Process().children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            os._exit(pytest.ExitCode.TESTS_FAILED)
