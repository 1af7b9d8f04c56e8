"""`RanksTestCase`: a unittest base class whose tests run on every rank of a pool.

The caller uses `_run_on_ranks`, and each rank runs `serve`. Under pytest, the plugin runs these tests
instead.
"""

from __future__ import annotations

import atexit
import functools
import multiprocessing.spawn
import pickle
import sys
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from hangless.testing._messages import Result, failure_result
from hangless.testing._spec import DEFAULT_BACKEND, DEFAULT_TIMEOUT, Spec
from hangless.testing._this_process import current_worker
from hangless.testing.pool._pool import LOAD_TIMEOUT, Pool
from hangless.testing.pool._pools import Pools
from hangless.testing.pool._report import prefixed_output, report_of
from hangless.testing.processes._fork_server import fork_server, import_path
from hangless.testing.processes._launch import main_module

if TYPE_CHECKING:
    from hangless.testing.pool._worker import Worker

__unittest = True  # Keeps this module's frames out of tracebacks.


def _in_ranks_only(method: Any) -> Any:
    """Wrap a class method so that it does nothing in the caller."""

    @functools.wraps(method.__func__)
    def guarded(cls: type) -> None:
        if current_worker():
            method.__func__(cls)

    return classmethod(guarded)


class RanksTestCase(unittest.TestCase):
    """Runs each test, with its `setUp` and `tearDown`, on `world_size` ranks whose default group is ready."""

    world_size: ClassVar[int] = 2
    backend: ClassVar[str] = DEFAULT_BACKEND
    timeout: ClassVar[float] = DEFAULT_TIMEOUT
    """In seconds."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("setUpClass", "tearDownClass"):  # A suite calls these in the calling process too.
            setattr(cls, name, _in_ranks_only(getattr(cls, name)))

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        """In a rank, run the test as usual. In the caller, have a pool run it."""
        method = getattr(self, self._testMethodName)
        if current_worker() or _has_unittest_flag("skip", self, method):
            return super().run(result)
        # unittest still counts and reports the test, but its method and fixtures are replaced meanwhile.
        run_on_ranks = functools.wraps(method)(lambda: _run_on_ranks(self))
        replaced = {self._testMethodName: run_on_ranks, "setUp": lambda: None, "tearDown": lambda: None}
        before = vars(self).copy()
        vars(self).update(replaced)
        try:
            return super().run(result)
        finally:
            for name in replaced.keys() - before.keys():
                delattr(self, name)
            vars(self).update({name: before[name] for name in replaced.keys() & before.keys()})

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        """Tell the pool of an exception at once, since `tearDown` may wait for the other ranks."""
        try:
            super()._callTestMethod(method)  # type: ignore[misc]
        except BaseException as error:
            if worker := current_worker():
                result = failure_result(error)
                if isinstance(error, unittest.SkipTest):
                    result = Result("skipped", str(error))
                elif _has_unittest_flag("expecting_failure", self, method):
                    result.kind = "xfailed"
                worker.send_early_result(result, may_hang=True)
            raise


def _has_unittest_flag(name: str, *holders: object) -> bool:
    """Whether a decorator such as `unittest.skip` has marked the class or the method."""
    return any(getattr(holder, f"__unittest_{name}__", False) for holder in holders)


@dataclass(frozen=True)
class _LoadTest:
    """A request to import a test.

    The next request runs it, so the import does not count toward its timeout.
    """

    # The class. It is pickled separately, because unpickling it imports the test's module, which needs the
    # caller's `sys.path` first.
    case: bytes
    name: str
    preparation: dict[str, Any]


@functools.cache
def _pools() -> Pools:
    """The caller's pools, which are closed at exit."""
    pools = Pools()
    fork_server()  # First, so that at exit it stops last.
    atexit.register(pools.close)
    return pools


def _run_on_ranks(case: RanksTestCase) -> None:
    """Run one test on a pool, and raise what unittest expects for its outcome."""
    spec = Spec.from_test_case(case)
    main = main_module() if type(case).__module__ == "__main__" else {}
    load = _LoadTest(pickle.dumps(type(case)), case._testMethodName, {"sys_path": import_path(), **main})
    pool, is_new = _pools().get(spec, lambda: Pool(spec, __name__, None))
    try:
        step = pool.wait_until_ready() if is_new else None
        if step is None or step.all_are("passed"):
            step = pool.run(load, LOAD_TIMEOUT)
        if step.all_are("passed"):
            step = pool.run("run", spec.timeout, "the test")
        sys.stdout.write(prefixed_output(step))
    finally:
        pool.close_unless_reusable()
    report = report_of(step)
    if report.kind == "skipped":
        raise unittest.SkipTest(report.headline)
    if report.kind != "passed":
        is_error = report.deciding_result is not None and report.deciding_result.details == "error"
        exception_type = RuntimeError if is_error else case.failureException
        raise exception_type(str(report))


class _RecordingResult(unittest.TestResult):
    """A `TestResult` that keeps the exceptions themselves, and not only their text."""

    def __init__(self) -> None:
        super().__init__()
        self.errors_seen: list[BaseException] = []

    def _exc_info_to_string(self, info: Any, test: unittest.TestCase) -> str:
        self.errors_seen.append(info[1])
        return str(super()._exc_info_to_string(info, test))  # type: ignore[misc]

    def to_result(self, case: unittest.TestCase) -> Result:
        """The test's first failure, or else its skip or pass."""
        if self.errors_seen:
            first = self.errors_seen[0]
            is_error = not isinstance(first, case.failureException)
            unexpected = self.errors if is_error else self.failures
            test, text = (self.expectedFailures or unexpected)[0]
            result = failure_result(first)
            result.text = f"{test}\n{text}"
            result.details = "error" if is_error else None  # unittest counts errors and failures separately.
            return result
        return Result("skipped", self.skipped[0][1]) if self.skipped else Result()


def serve(worker: Worker, _: None) -> NoReturn:
    """A rank's main loop under unittest: load a test, run it, and reply after each."""
    case: RanksTestCase | None = None
    result = Result()
    while True:
        worker.reply(result)
        request = worker.next_request()
        try:
            if isinstance(request, _LoadTest):
                multiprocessing.spawn.prepare(request.preparation)
                case = pickle.loads(request.case)(request.name)
                result = Result()
            elif case is not None:
                worker.groups.set_timeout(case.timeout)
                results = _RecordingResult()
                with worker.interruptible():
                    unittest.TestSuite([case]).run(results)
                result = results.to_result(case)
                result.plants = worker.remove_plants()
        except BaseException as error:
            result = failure_result(error)
