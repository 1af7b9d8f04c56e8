"""What all tests share: a clean start, the command line's options and the `jobs` fixture."""

import gc
from importlib.util import find_spec

import inherited
import pytest

from hangless.testing.processes._preload import preload

pytest.register_assert_rewrite(
    "jobs", "never_alarms", "random_programs", "recovered_jobs", "watched_jobs", "watched_programs"
)


def pytest_addoption(parser):
    parser.addoption(
        "--hosts", default="", help='spreads the ranks of every job over hosts, as in "ab" or "aab"'
    )
    parser.addoption(
        "--slow-programs", action="store_true", help="runs the slow programs of tests/gpu on the CPU too"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart():
    """By now pytest has chosen its own colours, and has not yet started a worker or imported a test."""
    inherited.drop_all()


def pytest_collection_modifyitems(items):
    """Runs the folders of short tests last, so that no worker is left alone with a long file at the end."""
    items.sort(key=lambda item: item.path.parent.name in ("diagnosis", "importers", "record", "system"))


def pytest_collection_finish():
    """Keeps the garbage collector from walking all of torch again and again while the tests run."""
    gc.freeze()


def pytest_unconfigure():
    """At exit, Triton would report frozen objects as leaks."""
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Has the fork server import what each rank would spend seconds on. Not sooner: it slows down forks.

    The ranks of a pool serve many tests, and one of those nearly always needs these.
    """
    if item.get_closest_marker("uses_dynamo") or item.get_closest_marker("ranks"):
        preload("torch._dynamo", "torch.distributed.tensor")  # `assert_close` imports the second.
        if find_spec("tabulate"):  # Dynamo imports it at exit. `make test-gpu` runs without it.
            preload("tabulate")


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


@pytest.fixture
def watched(jobs):
    from watched_jobs import WatchedJobs

    return WatchedJobs(jobs)
