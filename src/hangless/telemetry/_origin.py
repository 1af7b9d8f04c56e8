"""What an event says of where it comes from: the host, and the scheduler's job."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from hangless._options import Settings
from hangless.record._event_settings import EventSettings

# For each scheduler, a variable that it always sets, and the one with the job's id. Kubernetes comes last,
# since the others may run inside it. It sets no id by itself, so the pod's manifest must.
_SCHEDULERS = (
    ("slurm", "SLURM_JOB_ID", "SLURM_JOB_ID"),
    ("pbs", "PBS_JOBID", "PBS_JOBID"),
    ("lsf", "LSB_JOBID", "LSB_JOBID"),
    ("kubernetes", "KUBERNETES_SERVICE_HOST", "JOB_NAME"),
)


def scheduler_job(environment: Mapping[str, str] = os.environ) -> tuple[str | None, str | None]:
    """The scheduler that this process runs under, and its id for the job, as far as they are known."""
    for scheduler, sign, job_id in _SCHEDULERS:
        if environment.get(sign):
            return scheduler, environment.get(job_id) or None
    return None, None


def host_name(settings: Settings) -> str:
    """What messages and events call this host."""
    return settings.host_id or socket.gethostname()


def event_settings(
    settings: Settings, root: Path | None, job: str = "", ledger_folder: str | None = None
) -> EventSettings:
    """The settings for the events of this process."""
    working_folder = None
    with contextlib.suppress(OSError):  # It has been removed.
        working_folder = os.getcwd()
    return EventSettings(
        job,
        host_name(settings),
        str(root) if root else None,
        ledger_folder,
        settings.on_verdict,
        working_folder,
        os.environ.get("PYTHONPATH"),
    )
