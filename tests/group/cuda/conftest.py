"""The `gpus` fixture, which runs jobs on the doubles of CUDA and NCCL."""

import pytest

pytest.register_assert_rewrite("contract_jobs", "gpu_jobs")


def pytest_generate_tests(metafunc):
    """Runs the contract tests on both doubles. tests/gpu imports them too, and runs each only once."""
    if metafunc.module.__name__.endswith("_contract"):
        metafunc.parametrize("generation", ["older", "rewritten"])


@pytest.fixture
def generation():
    import torch

    return "rewritten" if torch.__version__ >= "2.16" else "older"


@pytest.fixture
def gpus(tmp_path, generation, full_exit):
    from gpu_jobs import GpuJobs

    jobs = GpuJobs(tmp_path, generation)
    jobs.full_exit = full_exit
    yield jobs
    jobs.close()
