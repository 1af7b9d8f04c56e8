"""The pytest plugin: `@pytest.mark.ranks`. It is loaded in every pytest run, and never imports torch."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from hangless.testing._case import RanksTestCase, spec_of
from hangless.testing._forks import preload
from hangless.testing._pytest_caller import Caller, apply_ranks_report
from hangless.testing._pytest_rank import IN_RANK
from hangless.testing._spec import DEFAULT_BACKEND, DEFAULT_TIMEOUT, Spec

_USAGE = f'ranks(n, ..., backend="{DEFAULT_BACKEND}", timeout={DEFAULT_TIMEOUT:g})'
_SIZE = "_hangless_world_size"
_CALLER = pytest.StashKey[Caller]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("hangless_preload", "modules to import once, before ranks are forked", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: run the test on n ranks, with the default group ready.")
    preload("pytest", *config.getini("hangless_preload"))
    config.stash[_CALLER] = caller = Caller(config)
    config.add_cleanup(caller.close)


def _specs(mark: pytest.Mark) -> list[Spec]:
    if unknown := sorted(mark.kwargs.keys() - {"backend", "timeout"}):
        raise ValueError(f"there is no argument {unknown[0]!r}")
    if not mark.args:
        raise ValueError("the number of ranks is missing")
    return [Spec(size, **mark.kwargs) for size in mark.args]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker("ranks")
    try:
        sizes = [spec.world_size for spec in _specs(mark)] if mark else []
    except ValueError:
        return  # Its setup reports this, without keeping other tests from running.
    if len(sizes) > 1:
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, sizes, ids=[f"{size}ranks" for size in sizes])


def _spec(item: pytest.Function) -> Spec | None:
    callspec = getattr(item, "callspec", None)
    of_case = [mark for mark in callspec.marks if mark.name == "ranks"] if callspec else []
    mark = of_case[0] if of_case else item.get_closest_marker("ranks")
    if mark is None:
        return spec_of(item.cls) if item.cls and issubclass(item.cls, RanksTestCase) else None
    specs = _specs(mark)
    if len(specs) == 1:
        return specs[0]
    size = callspec.params.get(_SIZE) if callspec and not of_case else None
    if size is None:
        raise ValueError("a pytest.param, a unittest test or a mark added late takes one number of ranks")
    return Spec(size, **mark.kwargs)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if IN_RANK in item.config.stash or not isinstance(item, pytest.Function):
        return
    try:
        spec = _spec(item)
    except ValueError as error:
        raise pytest.fail.Exception(f"{error}. Usage: @pytest.mark.{_USAGE}", pytrace=False) from None
    if spec is not None:
        item.config.stash[_CALLER].take_over(item, spec)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    apply_ranks_report(item, report)
    return report
