import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("cli", "diagnosis", "group/cuda")]
pytest.register_assert_rewrite("doc_blocks", "gpu_jobs")


@pytest.fixture
def gpus(tmp_path):
    import torch
    from gpu_jobs import GpuJobs

    jobs = GpuJobs(tmp_path, "rewritten" if torch.__version__ >= "2.16" else "older")
    yield jobs
    jobs.close()


@pytest.fixture
def blocks(request):
    """Looked up this late so that a stale phrase fails its own test, and not the collection."""
    from doc_blocks import find

    return [find(page, phrase) for page, phrase in request.function.covered]


@pytest.fixture
def block(blocks):
    [only] = blocks
    return only
