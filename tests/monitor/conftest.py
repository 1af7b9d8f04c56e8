import contextlib

import pytest

pytest.register_assert_rewrite("fake_hosts")


@pytest.fixture
def start(tmp_path):
    """Starts a job of fake ranks with the arguments of `Hosts`, and ends it after the test."""
    from fake_hosts import Hosts

    with contextlib.ExitStack() as stack:
        yield lambda *args, **named: stack.enter_context(contextlib.closing(Hosts(tmp_path, *args, **named)))
