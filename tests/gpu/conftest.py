import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent.parent / "group" / "cuda"))


@pytest.fixture
def gpus(tmp_path):
    from gpu_jobs import GpuJobs

    from hangless.compat._cuda import has_gpus

    if not has_gpus():
        pytest.skip("needs a GPU, and a build of torch with NCCL")
    jobs = GpuJobs(tmp_path, None)
    yield jobs
    jobs.close()
