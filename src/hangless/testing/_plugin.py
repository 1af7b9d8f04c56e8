"""The pytest plugin."""

from __future__ import annotations

import pytest

from hangless.testing._forks import preload


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("hangless_preload", "modules to import once, before ranks are forked", type="args")


def pytest_configure(config: pytest.Config) -> None:
    preload("pytest", *config.getini("hangless_preload"))
