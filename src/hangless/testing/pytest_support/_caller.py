"""pytest in the process that the user started: each phase of a marked test becomes a step on a pool.

The test stays an ordinary item here, so selection, skip marks, reports and other plugins work as ever.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
import types
from pathlib import Path
from typing import Any

import pytest

from hangless.testing._messages import GroupHealth, Step
from hangless.testing._spec import Spec
from hangless.testing.pool._pool import LOAD_TIMEOUT, Pool
from hangless.testing.pool._pools import Pools
from hangless.testing.pool._report import Report, prefixed_output, report_of
from hangless.testing.processes._preload import preload
from hangless.testing.pytest_support._rank import BeginTest, Invocation, LeaveScopes, PhaseDetails, When
from hangless.testing.pytest_support._tree import address_of

# The ranks' report on an item's latest phase, until pytest makes its own.
_REPORT = pytest.StashKey[Report]()


class Caller:
    """The plugin's state for one pytest run: its pools, and the scopes that their ranks have entered."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._pools = Pools()
        self._numbers = itertools.count()
        self._entered_scopes: set[tuple[Pool, object]] = set()

    def close(self) -> None:
        self._pools.close()

    def run_on_ranks(self, item: pytest.Function, spec: Spec) -> None:
        """Replace the item's setup, call and teardown with steps on a pool."""
        test = _MarkedTest(self, item, spec)
        vars(item).update(setup=test.setup, runtest=test.call, teardown=test.teardown)

    def amend_report(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Copy the ranks' outcome into pytest's report, if this phase ran on ranks."""
        if _REPORT in item.stash:
            _amend_report(item.stash[_REPORT], report)
            del item.stash[_REPORT]

    def pool(self, spec: Spec) -> tuple[Pool, bool]:
        """A pool for `spec`, and whether it is new."""
        return self._pools.get(spec, lambda: self._start(spec))

    def temp_path(self, name: str) -> Path:
        """A new name in pytest's temporary folder. Whoever needs the folder makes it."""
        base: Path = vars(self._config)["_tmp_path_factory"].getbasetemp()
        stem = re.sub(r"\W", "_", name)[:30]
        return base / f"{stem}-ranks{next(self._numbers)}"

    def enter_scopes(self, pool: Pool, item: pytest.Item, timeout: float) -> None:
        """Have the ranks leave a class, module or session when this process does, whichever test is next."""
        for depth, node in enumerate(item.listchain()[:-1]):
            if (pool, node) not in self._entered_scopes:
                self._entered_scopes.add((pool, node))
                node.addfinalizer(functools.partial(self._on_scope_end, pool, node, depth, timeout))

    def _on_scope_end(self, pool: Pool, node: object, depth: int, timeout: float) -> None:
        self._entered_scopes.remove((pool, node))
        if pool.is_usable():
            _leave_scopes(pool, depth, timeout)

    def _start(self, spec: Spec) -> Pool:
        """Start ranks that each run pytest with this run's arguments and plugins."""
        config = self._config
        installed = [plugin for plugin, _ in config.pluginmanager.list_plugin_distinfo()]
        preload(*(plugin.__name__ for plugin in installed if isinstance(plugin, types.ModuleType)))
        temp = self.temp_path("pool")
        temp.mkdir(mode=0o700)
        params = config.invocation_params
        plugins = [plugin for plugin in params.plugins or () if isinstance(plugin, str)]
        args = [str(arg) for arg in params.args]
        invocation = Invocation(args, plugins, params.dir, temp, getattr(config, "workerinput", None))
        return Pool(spec, Invocation.__module__, invocation)


def _leave_scopes(pool: Pool, depth: int, timeout: float) -> None:
    """Have the ranks tear down all fixtures but those of the `depth` outermost scopes."""
    step = pool.run(LeaveScopes(depth), timeout, "tearing down fixtures")
    sys.stdout.write(prefixed_output(step))
    pool.close_unless_reusable()
    if not step.all_are("passed"):
        pytest.fail(str(report_of(step)), pytrace=False)


class _MarkedTest:
    """The three phases of one multi-rank test, as pytest calls them in the caller."""

    def __init__(self, caller: Caller, item: pytest.Function, spec: Spec) -> None:
        self._caller = caller
        self._item = item
        self._spec = spec
        self._pool: Pool | None = None
        self._ranks_await_next_phase = False

    def setup(self) -> None:
        pool, is_new = self._caller.pool(self._spec)
        self._pool = pool
        if is_new:
            self._fail_unless_loaded(pool.wait_until_ready())
        self._caller.enter_scopes(pool, self._item, self._spec.timeout)
        begin = BeginTest(address_of(self._item), self._caller.temp_path(self._item.name), self._spec.timeout)
        self._fail_unless_loaded(pool.run(begin, LOAD_TIMEOUT))
        self._run_phase("setup")

    def call(self) -> None:
        self._run_phase("call")

    def teardown(self) -> None:
        pool = self._pool
        if pool is None or pool.is_closed:
            return
        try:
            if self._ranks_await_next_phase:
                self._run_phase("teardown")
                if pool.health is GroupHealth.CHANGED:  # The pool will be closed, which ends every scope.
                    _leave_scopes(pool, 0, self._spec.timeout)
        finally:
            pool.close_unless_reusable()  # After a failure, the ranks tear down while they abort.

    def _fail_unless_loaded(self, step: Step) -> None:
        if not step.all_are("passed"):
            self._forward_output("setup", step, {})
            pytest.fail(str(report_of(step)), pytrace=False)

    def _run_phase(self, when: When) -> None:
        """Run one phase on the ranks, and end it here as it ended there."""
        assert self._pool is not None
        step = self._pool.run(
            when, self._spec.timeout, "the test" if when == "call" else f"the test's {when}"
        )
        self._ranks_await_next_phase = step.all_are("passed", "skipped")
        details = {s.rank: s.result.details for s in step.statuses if s.result and s.result.details}
        self._forward_output(when, step, details)
        report = report_of(step)
        if report.kind == "passed":
            # If the test applied xfail while it ran, only the ranks know of an unexpected pass.
            report = Report("passed", deciding_result=step.statuses[0].result)
        self._item.stash[_REPORT] = report
        if report.kind == "skipped":
            pytest.skip(report.headline)
        if report.kind == "xfailed":
            pytest.xfail(report.headline)
        if report.kind == "failed":
            pytest.fail(str(report), pytrace=False)

    def _forward_output(self, when: When, step: Step, details: dict[int, PhaseDetails]) -> None:
        """Give pytest the ranks' output, logs, properties and warnings, as if they were its own."""
        item = self._item
        if item.config.getoption("capture", "no") == "no":
            sys.stdout.write(prefixed_output(step))
        else:
            for status in step.all_statuses:
                item.add_report_section(when, f"stdout and stderr of rank {status.rank},", status.output)
        for rank, detail in details.items():
            for key, text in detail.logs:
                item.add_report_section(when, f"{key} of rank {rank},", text)
        first = details.get(step.statuses[0].rank) if step.statuses else None
        if first:  # One rank's properties only, or the report would have each of them several times.
            item.user_properties.extend(first.properties)
        distinct = {str(warning): warning for detail in details.values() for warning in detail.warnings}
        for warning in distinct.values():
            arguments = {
                "warning_message": warning,
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def _amend_report(report: Report, target: pytest.TestReport) -> None:
    """Show the deciding rank's own traceback and xfail state, since only it saw the real exception."""
    details: PhaseDetails | None = report.deciding_result.details if report.deciding_result else None
    if details is None:
        return
    is_plain_pass = report.kind == "passed" and details.outcome == "passed" and details.wasxfail is None
    if is_plain_pass:
        return
    target.outcome = details.outcome
    vars(target).pop("wasxfail", None)
    if details.wasxfail is not None:
        target.wasxfail = details.wasxfail
    longrepr: Any = details.longrepr
    if report.kind == "failed":
        if not hasattr(longrepr, "addsection"):
            longrepr = str(report)
        else:
            who = report.headline.partition(":")[0]
            longrepr.addsection(who, report.rank_summary)
            if longrepr.reprcrash is not None:
                longrepr.reprcrash.message = f"{who}: {longrepr.reprcrash.message}"
    target.longrepr = longrepr
