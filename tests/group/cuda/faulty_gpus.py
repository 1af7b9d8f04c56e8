"""Makes a rank's GPU fail, on the double or for real, and checks how a verdict names that GPU."""

import re
import socket
import types

import cuda_double
import torch
import torch.distributed as dist
from gpu_jobs import GPU, is_double, on_gpu
from jobs import until

from hangless.rank._job import running_jobs

ASSERT = "device-side assert triggered"
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 1024.00 TiB. GPU 0 has a total capacity of 79.11 GiB"
_IDENTITY = r"cuda:0 \(.+, PCI [0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.0, UUID [0-9a-f-]{36}\)"


def identify_the_double(device=0):
    """Has torch say that CUDA runs, with a context on that device. Its PCI bus tells the ranks apart."""
    rank = dist.get_rank()
    torch.cuda.device_count = lambda: device + 1
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(
        name="NVIDIA H100",
        uuid=f"6c1f0a52-93d4-7be8-20aa-{rank:012x}",
        pci_domain_id=0,
        pci_bus_id=0x3A + rank,
        pci_device_id=0,
    )
    torch._C._cuda_hasPrimaryContext = lambda index: index == device
    torch.cuda.is_initialized = lambda: True


def identify_gpu():
    if is_double():
        identify_the_double()


def await_gpu_on_record():
    until(lambda: running_jobs()[0].context.gpus.known)


def trip_an_assert():
    """Enqueues a kernel that fails. A real GPU raises nothing until the next call of CUDA."""
    if is_double():
        cuda_double.fail_in_a_kernel(ASSERT)
    else:
        on_gpu([1, 2])[on_gpu([7], torch.int64)]


def break_gpu():
    """Returns once the GPU has failed, and the program has caught the error."""
    try:
        trip_an_assert()
        torch.cuda.synchronize()
    except torch.AcceleratorError:
        return
    raise AssertionError("the GPU has not failed")


def allocate_too_much():
    if is_double():
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)
    torch.empty(2**50, dtype=torch.uint8, device=GPU)


def assert_names_gpu(message, host=None):
    assert f" on {host or socket.gethostname()[:60]}" in message, message
    assert re.search(_IDENTITY, message), message
