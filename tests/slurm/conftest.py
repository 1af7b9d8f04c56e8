import contextlib
import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("docs", "netns")]
pytest.register_assert_rewrite("slurm_cluster", "slurm_jobs")


def pytest_collection_modifyitems(items):
    """A test runs several jobs at once, and each of its waits has a limit of its own."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(300))


@pytest.fixture
def cluster(request, tmp_path):
    """A new one for each test, which takes a second. A parameter gives the nodes' host names."""
    from slurm_cluster import NODES, Cluster, obstacle

    if reason := obstacle():
        pytest.fail(reason)
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        cluster.start(getattr(request, "param", NODES))
        yield cluster


@pytest.fixture
def blocks(request):
    """The blocks of the manual that the test names in `@covers`."""
    from doc_blocks import find

    return [find(page, phrase) for page, phrase in request.function.covered]
