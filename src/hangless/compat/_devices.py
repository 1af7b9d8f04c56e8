"""Which GPUs this process uses. Nothing here starts CUDA, creates a context, or runs in one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class DeviceIdentity(NamedTuple):
    """What identifies a GPU outside this process, whatever CUDA_VISIBLE_DEVICES says."""

    name: str
    pci_address: str
    uuid: str


def has_started() -> bool:
    """Whether the program has started CUDA. The other functions may be called only then."""
    return bool(torch.cuda.is_initialized())


def has_context(index: int) -> bool:
    bindings: Any = torch._C  # Only a build for CUDA has the function.
    return bool(bindings._cuda_hasPrimaryContext(index))


def with_context() -> list[int]:
    """The indexes of the devices on which the process has a context."""
    return list(filter(has_context, range(torch.cuda.device_count())))


def identity_of(index: int) -> DeviceIdentity:
    """Torch reads every device's properties as it starts CUDA, so this works after a fault too."""
    device: Any = torch.cuda.get_device_properties(index)
    address = f"{device.pci_domain_id:04x}:{device.pci_bus_id:02x}:{device.pci_device_id:02x}.0"
    return DeviceIdentity(device.name, address, str(device.uuid))
