"""In watch mode too, the verdict on a rank names its GPU. Torch's account of the devices is made up."""

import os
import resource
import types

import pytest
import torch
import torch.distributed as dist
from jobs import until

from hangless.rank._job import running_jobs

GPU = "cuda:1 (NVIDIA H100, PCI 0000:3b:00.0, UUID 6c1f0a52-93d4-7be8-20aa-5d7e41c09b13)"


def start_cuda():
    """As a program that chooses its device only after `init_process_group`."""
    properties = types.SimpleNamespace(
        name="NVIDIA H100",
        uuid="6c1f0a52-93d4-7be8-20aa-5d7e41c09b13",
        pci_domain_id=0,
        pci_bus_id=0x3B,
        pci_device_id=0,
    )
    torch.cuda.device_count = lambda: 2
    torch.cuda.get_device_properties = {1: properties}.__getitem__
    torch._C._cuda_hasPrimaryContext = lambda index: index == 1
    torch.cuda.is_initialized = lambda: True


def fails(rank, cause):
    if rank == 0:
        dist.all_reduce(torch.ones(4))
    start_cuda()
    if cause == "raised":
        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
    until(lambda: running_jobs()[0].context.gpus.known)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


@pytest.mark.parametrize("cause", ["raised", "died"])
def test_the_verdict_names_the_gpu(watched, cause):
    watched.start(fails, 2, cause)
    assert f"Its GPU: {GPU}." in watched.verdict(cause, (1,))


def never_starts_cuda(rank):
    asked = []
    torch.cuda._lazy_init = torch.cuda.get_device_properties = lambda *args: asked.append(args)
    torch._C._cuda_hasPrimaryContext = asked.append
    context = running_jobs()[0].context
    context.gpus.update()
    context.departure("exited", RuntimeError("CUDA error: unknown error"))
    assert not asked and not context.gpus.known


def test_a_program_that_has_not_started_cuda_is_asked_nothing(watched):
    watched.succeed(never_starts_cuda, 1)
