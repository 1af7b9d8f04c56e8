"""The pytest plugin: `@pytest.mark.ranks`.

Every pytest run loads it, so it imports little, and leaves the work to `pytest_support/`. The pytest session
inside each rank loads it too; `IN_RANK` keeps that one from starting ranks of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from hangless.testing._pytest_stash import IN_RANK
from hangless.testing._spec import DEFAULT_BACKEND, DEFAULT_TIMEOUT, Spec
from hangless.testing.processes._head_start import head_start
from hangless.testing.processes._preload import preload

if TYPE_CHECKING:
    from hangless.testing.pytest_support._caller import Caller

_USAGE = f'ranks(n, ..., backend="{DEFAULT_BACKEND}", timeout={DEFAULT_TIMEOUT:g})'
# The hidden parameter of a test that is marked with several numbers of ranks.
_SIZE_FIXTURE = "_hangless_world_size"
_CALLER = pytest.StashKey["Caller"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("hangless_preload", "modules to import once, before ranks are forked", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: run the test on n ranks, with the default group ready.")
    preload("pytest", *config.getini("hangless_preload"))


def _caller(config: pytest.Config) -> Caller:
    """This run's `Caller`, made when the first multi-rank test needs it."""
    if _CALLER not in config.stash:
        from hangless.testing.pytest_support._caller import Caller

        config.stash[_CALLER] = caller = Caller(config)
        config.add_cleanup(caller.close)
    return config.stash[_CALLER]


def _specs_of_mark(mark: pytest.Mark) -> list[Spec]:
    """One `Spec` for each number of ranks in the mark. Raises ValueError for bad arguments."""
    if unknown := sorted(mark.kwargs.keys() - {"backend", "timeout"}):
        raise ValueError(f"there is no argument {unknown[0]!r}")
    if not mark.args:
        raise ValueError("the number of ranks is missing")
    return [Spec(size, **mark.kwargs) for size in mark.args]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Let the fork server start while pytest imports a test file."""
    config = collector.config
    if not isinstance(collector, pytest.Module) or IN_RANK in config.stash or config.option.collectonly:
        return (yield)
    with head_start(collector.path):
        return (yield)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Turn `ranks(2, 4)` into one test for each number."""
    mark = metafunc.definition.get_closest_marker("ranks")
    try:
        sizes = [spec.world_size for spec in _specs_of_mark(mark)] if mark else []
    except ValueError:
        return  # Its setup reports this, without keeping other tests from running.
    if len(sizes) > 1:
        metafunc.fixturenames.append(_SIZE_FIXTURE)
        metafunc.parametrize(_SIZE_FIXTURE, sizes, ids=[f"{size}ranks" for size in sizes])


def _spec_of_item(item: pytest.Function) -> Spec | None:
    """What the test asks for, or None if it is an ordinary test. Raises ValueError for a bad mark."""
    callspec = getattr(item, "callspec", None)
    param_marks = [mark for mark in callspec.marks if mark.name == "ranks"] if callspec else []
    mark = param_marks[0] if param_marks else item.get_closest_marker("ranks")
    if mark is None:
        case_module = sys.modules.get("hangless.testing._case")  # If it is not loaded, it has no subclass.
        is_ranks_test_case = (
            case_module is not None
            and item.cls is not None
            and issubclass(item.cls, case_module.RanksTestCase)
        )
        return Spec.from_test_case(item.cls) if is_ranks_test_case else None
    specs = _specs_of_mark(mark)
    if len(specs) == 1:
        return specs[0]
    size = callspec.params.get(_SIZE_FIXTURE) if callspec and not param_marks else None
    if size is None:
        raise ValueError("a pytest.param, a unittest test or a mark added late takes one number of ranks")
    return Spec(size, **mark.kwargs)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Hand a multi-rank test over to a pool, before pytest sets up its fixtures here."""
    if IN_RANK in item.config.stash or not isinstance(item, pytest.Function):
        return
    try:
        spec = _spec_of_item(item)
    except ValueError as error:
        raise pytest.fail.Exception(f"{error}. Usage: @pytest.mark.{_USAGE}", pytrace=False) from None
    if spec is not None:
        _caller(item.config).run_on_ranks(item, spec)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Put the ranks' outcome into pytest's report, after all other plugins have had their turn."""
    report = yield
    if _CALLER in item.config.stash:
        item.config.stash[_CALLER].amend_report(item, report)
    return report
