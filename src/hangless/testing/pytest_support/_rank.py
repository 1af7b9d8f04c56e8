"""pytest inside a rank: a session with the caller's arguments that runs one phase of a test at a time.

The session never finishes and logs no report, so plugins write no results from here.
"""

from __future__ import annotations

import os
import pickle
import sys
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast

import pytest

from hangless.testing._messages import Result, failure_result
from hangless.testing._pytest_stash import IN_RANK
from hangless.testing.pytest_support._tree import CollectionTree, ItemAddress

if TYPE_CHECKING:
    from hangless.testing.pool._worker import Worker

When = Literal["setup", "call", "teardown"]

# Turns off what only the caller may do: distribute tests, capture output, report coverage, debug, select the
# last failures and write logs.
_OPTION_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(["numprocesses", "maxprocesses", "debug"]),
    **dict.fromkeys(["distload", "looponfail", "usepdb", "trace", "lf", "failedfirst", "cacheclear"], False),
    "dist": "no",
    "tx": [],
    "cov_source": [],
    "capture": "no",
    "log_file": os.devnull,
}


@dataclass(frozen=True)
class Invocation:
    """How the caller's pytest was started, so that a rank can start its own alike."""

    args: list[str]
    plugins: list[str]
    folder: Path
    temp: Path
    workerinput: object  # pytest-xdist's, if the caller is one of its workers.


@dataclass(frozen=True)
class BeginTest:
    """A request to find a test. Its setup, call and teardown follow as requests of their own."""

    address: ItemAddress
    tmp_path: Path
    timeout: float


@dataclass(frozen=True)
class LeaveScopes:
    """A request to tear down all fixtures but those of the `depth` outermost scopes."""

    depth: int


@dataclass
class PhaseDetails:
    """The parts of a rank's pytest report that the caller copies into its own."""

    outcome: Literal["passed", "failed", "skipped"]
    longrepr: Any
    wasxfail: str | None
    logs: list[tuple[str, str]]
    properties: list[tuple[str, object]] = field(default_factory=list)
    warnings: list[warnings.WarningMessage] = field(default_factory=list)


def serve(worker: Worker, invocation: Invocation) -> None:
    """A rank's main function under pytest. `_RankPlugin` takes over the session's test loop."""
    os.chdir(invocation.folder)
    args = invocation.args.copy()
    # The fork server has imported the plugins already, which is too early to rewrite their assertions.
    end_of_options = args.index("--") if "--" in args else len(args)
    args.insert(end_of_options, "-Wignore::pytest.PytestAssertRewriteWarning")
    sys.exit(pytest.main(args, [*invocation.plugins, _RankPlugin(worker, invocation)]))


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


class _RankPlugin:
    """Makes a pytest session run the tests that the pool asks for, one phase at a time."""

    def __init__(self, worker: Worker, invocation: Invocation) -> None:
        self._worker = worker
        self._invocation = invocation
        self._scopes: list[Any] = []  # From the session down to the latest test.
        self._tmp_path = invocation.temp
        self._phase_result = Result()
        self._warnings: list[warnings.WarningMessage] = []
        self._failed_subtests: list[pytest.TestReport] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, object, object]:
        vars(early_config.known_args_namespace).update(_OPTION_OVERRIDES)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OPTION_OVERRIDES, basetemp=self._invocation.temp / str(self._worker.rank))
        config.stash[IN_RANK] = True
        if self._invocation.workerinput is not None:
            vars(config)["workerinput"] = self._invocation.workerinput
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        """Collect nothing at the start. `CollectionTree` imports a file when a test in it is asked for."""
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # pytest-timeout watches the caller.

    @pytest.fixture
    def tmp_path(self) -> Path:
        """A folder for this test, the same on all its ranks."""
        self._tmp_path.mkdir(mode=0o700, exist_ok=True)
        return self._tmp_path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:  # Nothing but a subtest logs a report here.
            self._failed_subtests.append(report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            seen = warning_message
            category = seen.category if _can_pickle(seen.category) else UserWarning
            self._warnings.append(
                warnings.WarningMessage(str(seen.message), category, seen.filename, seen.lineno)
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        """Serve the pool's requests until it stops this rank."""
        self._worker.dump_on_faults()  # Again, since pytest has pointed faulthandler elsewhere.
        tree = CollectionTree(session)
        self._worker.tear_down = lambda: self._leave_scopes(session, 0)
        result = Result()
        while True:
            self._worker.reply(result)
            request = self._worker.next_request()
            try:
                if isinstance(request, BeginTest):
                    result = self._run_test(tree.find(request.address), request)
                elif isinstance(request, LeaveScopes):
                    self._leave_scopes(session, request.depth)
                    self._worker.remove_plants()
                    result = Result()
            except BaseException as error:
                result = failure_result(error)

    def _leave_scopes(self, session: pytest.Session, depth: int) -> None:
        # pytest keeps the scopes that it shares with the next test; given a collector, it keeps that one's.
        session._setupstate.teardown_exact(self._scopes[depth - 1] if depth else None)

    def _run_test(self, item: pytest.Item, request: BeginTest) -> Result:
        """Run a test inside other plugins' wrappers, and return the result of its teardown."""
        self._scopes = item.listchain()
        self._tmp_path = request.tmp_path
        self._warnings = []
        self._worker.groups.set_timeout(request.timeout)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        self._phase_result.details.warnings = self._warnings
        self._phase_result.details.properties = [pair for pair in item.user_properties if _can_pickle(pair)]
        return self._phase_result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Run each phase when the pool asks for it.

        Each reply answers the request before, so the first one answers `BeginTest`. The reply to the teardown
        is sent later, by the test loop, since pytest records a test's warnings only once this hook has
        returned.
        """
        phases: dict[When, Callable[[], object]] = {
            "setup": lambda: item.ihook.pytest_runtest_setup(item=item),
            "call": lambda: item.ihook.pytest_runtest_call(item=item),
            "teardown": lambda: item.ihook.pytest_runtest_teardown(item=item, nextitem=item.parent),
        }
        function = cast(Any, item)
        if not function._request:
            function._initrequest()
        self._phase_result = Result()
        when = None
        while when != "teardown":
            self._worker.reply(self._phase_result)
            when = cast(When, self._worker.next_request())
            self._phase_result = self._run_phase(item, when, phases[when])
        # As pytest does, to free the fixtures' values.
        function._request = False
        function.funcargs = None
        return True

    def _run_phase(self, item: pytest.Item, when: When, body: Callable[[], object]) -> Result:
        """Run one phase as pytest would, and turn its report into a `Result`."""
        self._failed_subtests = []
        if when == "teardown":
            self._worker.remove_plants()  # Any that are left were for a body that was skipped.
        with self._worker.interruptible():
            call = pytest.CallInfo.from_call(body, when)
        if call.excinfo is not None:
            # The full report takes a while to render.
            self._worker.send_early_result(failure_result(call.excinfo.value))
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        logs = [(key, text) for phase, key, text in item._report_sections if phase == when]
        result = Result()
        if str(report.longrepr).startswith(("[XPASS", "Unexpected success", "Failed: Unexpected success")):
            pass  # It is unexpected only if every rank passes, which the caller finds out.
        elif call.excinfo is not None:
            result = failure_result(call.excinfo.value)
        elif self._failed_subtests:
            report = self._failed_subtests[0]
            result = Result("failed", f"subtest {report.head_line}")
        elif report.failed:
            result = Result("failed", "a plugin failed the test")
        wasxfail = getattr(report, "wasxfail", None)
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else wasxfail
            result = Result("skipped" if wasxfail is None else "xfailed", reason or "")
        if result.kind != "passed":
            result.text = report.longreprtext
        is_structured = isinstance(report.longrepr, tuple) or hasattr(report.longrepr, "addsection")
        longrepr = report.longrepr if is_structured or report.longrepr is None else report.longreprtext
        if when != "setup":  # A fixture may plant for the test's body.
            result.plants = self._worker.remove_plants()
        result.details = PhaseDetails(report.outcome, longrepr, wasxfail, logs)
        return result
