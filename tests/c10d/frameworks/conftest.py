"""Has the fork server import the parts of torch that these tests use."""

import pytest

from hangless.testing.processes._preload import preload


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Each new rank would spend seconds on these imports."""
    packages = [
        "algorithms.ddp_comm_hooks",
        "checkpoint.state_dict",
        "fsdp",
        "optim",
        "pipelining",
        "tensor.parallel",
    ]
    preload(*(f"torch.distributed.{package}" for package in packages))
