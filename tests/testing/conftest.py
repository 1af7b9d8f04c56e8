"""Has the fork server import what DDP needs, which would otherwise take each rank seconds."""

import pytest

from hangless.testing.processes._preload import preload


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if "ddp" in item.name:
        preload("torch._dynamo")
