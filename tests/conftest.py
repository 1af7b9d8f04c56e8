"""What all tests share: a clean start, the `--hosts` option and the `jobs` fixture."""

import inherited
import pytest

pytest.register_assert_rewrite("jobs", "never_alarms", "random_programs")


def pytest_addoption(parser):
    parser.addoption(
        "--hosts", default="", help='spreads the ranks of every job over hosts, as in "ab" or "aab"'
    )


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart():
    """By now pytest has chosen its own colours, and has not yet started a worker or imported a test."""
    inherited.drop_all()


@pytest.fixture
def hosts(request):
    return request.config.getoption("hosts")


@pytest.fixture
def full_exit(request):
    return request.node.get_closest_marker("full_exit") is not None


@pytest.fixture
def jobs(tmp_path, hosts, full_exit):
    from jobs import Jobs

    jobs = Jobs(tmp_path / "jobs", hosts)
    jobs.full_exit = full_exit
    yield jobs
    jobs.close()
