import contextlib
import os

import pytest
from virtual_hosts import Network, obstacle


@pytest.fixture
def network(jobs):
    """Closed before `jobs`, so that no monitor waits for a host that a failed test left cut off."""
    if reason := obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(reason)
    with contextlib.closing(Network()) as network:
        yield network
