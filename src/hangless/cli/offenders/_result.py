"""The result of `offenders`: each host's faults, summed up."""

from __future__ import annotations

from collections import Counter
from datetime import datetime

from msgspec import Struct

from hangless.cli.offenders._blame import AgainstNoHost, Fault
from hangless.cli.offenders._names import short_name


class Gpu(Struct):
    """A GPU that a culprit used, and in how many of its host's faults."""

    name: str
    pci_address: str
    uuid: str
    faults: int = 0


class Offender(Struct):
    """One host's faults of one kind."""

    host: str
    faults: int
    causes: dict[str, int]
    """The commonest first."""
    last_time: datetime
    last_summary: str
    devices: list[Gpu]
    """The one with most faults first."""
    scheduler_job_ids: list[str]
    """The latest first."""


class Offenders(Struct):
    """This is what `--json` prints. Fields may be added, but none may go or change its meaning."""

    hardware: list[Offender]
    unexplained: list[Offender]
    exclude: list[str]
    against_no_host: AgainstNoHost
    events: int
    """How many were read, of any kind and age, with their copies."""
    warnings: list[str]


def rank_hosts(faults_by_host: dict[str, list[Fault]]) -> list[Offender]:
    """The hosts with most faults first, and among equals the one that failed last."""
    offenders = [_sum_up(host, faults) for host, faults in faults_by_host.items()]
    return sorted(offenders, key=lambda one: (-one.faults, -one.last_time.timestamp(), one.host))


def _sum_up(host: str, faults: list[Fault]) -> Offender:
    # The first verdict stands for a fault, since the later ones follow from it.
    firsts = [fault[0] for fault in reversed(faults)]
    causes = Counter(str(charge.cause) for charge in firsts if charge.cause)
    job_ids = (charge.scheduler_job_id for fault in reversed(faults) for charge in fault)
    return Offender(
        host=host,
        faults=len(faults),
        causes=dict(causes.most_common()),
        last_time=firsts[0].time,
        last_summary=firsts[0].summary,
        devices=_gpus(host, faults),
        scheduler_job_ids=list(dict.fromkeys(filter(None, job_ids))),
    )


def _gpus(host: str, faults: list[Fault]) -> list[Gpu]:
    """The host's GPUs that can be told apart. An index cannot, as it depends on CUDA_VISIBLE_DEVICES."""
    gpus: dict[tuple[str, str], Gpu] = {}
    for fault in faults:
        names = {
            (device.pci_address, device.uuid): device.name
            for charge in fault
            for device in charge.devices
            if short_name(device.host) == host and (device.pci_address or device.uuid)
        }
        for identity, name in names.items():
            gpus.setdefault(identity, Gpu(name, *identity)).faults += 1
    return sorted(gpus.values(), key=lambda gpu: -gpu.faults)
