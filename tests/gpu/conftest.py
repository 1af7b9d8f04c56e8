"""The fixtures `gpus`, which runs scenarios on a real GPU, and `programs`, which compares with stock."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent.parent / "group" / "cuda"))
pytest.register_assert_rewrite("contract_jobs", "gpu_jobs", "program_jobs")


def _skip_without_gpu():
    from hangless.compat._cuda import has_gpus

    if not has_gpus():
        pytest.skip("needs a GPU, and a build of torch with NCCL")


def pytest_generate_tests(metafunc):
    """Makes a test of a program for the GPU and, unless it is marked `gpu`, another for the CPU."""
    if "programs" not in metafunc.fixturenames:
        return
    is_marked = metafunc.definition.get_closest_marker
    devices = [pytest.param("cuda:0", marks=pytest.mark.gpu, id="cuda")]
    if not is_marked("gpu"):
        is_left_out = bool(is_marked("slow_program")) and not metafunc.config.getoption("slow_programs")
        skip = pytest.mark.skipif(is_left_out, reason="needs --slow-programs")
        devices.append(pytest.param("cpu", marks=[pytest.mark.program_on_cpu, skip]))
    metafunc.parametrize("programs", devices, indirect=True)


@pytest.fixture
def gpus(tmp_path):
    from gpu_jobs import GpuJobs

    _skip_without_gpu()
    jobs = GpuJobs(tmp_path, None)
    yield jobs
    jobs.close()


@pytest.fixture
def programs(request, jobs, tmp_path):
    import torch
    from program_jobs import Programs

    device = torch.device(request.param)
    if device.type == "cuda":
        _skip_without_gpu()
        jobs.full_exit = True  # The real CUDA and NCCL have a teardown that can hang.
    return Programs(jobs, device, tmp_path)
