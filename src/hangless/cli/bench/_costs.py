"""Measures what hangless costs apart from its calls: waiting, the monitor, and being installed."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from msgspec import Struct

from hangless.cli._terminal import CommandError
from hangless.cli.bench._jobs import run_job
from hangless.cli.bench._monitors import await_monitor
from hangless.system._cpu_time import cpu_seconds

# Fails a job that is stuck. It is far longer than the wait that is measured.
_GROUP_TIMEOUT = timedelta(minutes=2)
# After an event such as a new rank, the monitor polls more often for a moment. Measuring starts after that.
_SETTLE_DELAY = 0.3

# A script that loads our entry point as `import torch` does, and times that alone. The difference between two
# whole imports would be lost in noise.
_TIME_ENTRY_POINT = """\
import time, torch
from importlib.metadata import entry_points
(ours,) = entry_points(group="torch.backends", name="hangless")
began = time.perf_counter()
ours.load()()
print(time.perf_counter() - began)
"""


class Cost(Struct, frozen=True):
    """One measured cost and the value that it should stay below. It is part of `bench --json`."""

    description: str
    value: float
    target: float
    unit: Literal["cores", "seconds", "bytes"]


def measure_costs(seconds: float, imports: int) -> dict[str, Cost]:
    """Measure all costs. Each use of CPU is observed for `seconds`; the import is timed `imports` times."""
    found = run_job(_run_rank, 2, seconds)[0]
    added = statistics.median(_time_entry_point() for _ in range(imports))
    return {
        "waiting_rank_cpu": Cost("CPU of a rank that waits", found["waiting"], 0.02, "cores"),
        "monitor_cpu": Cost("CPU of the monitor in a busy job", found["busy"], 0.01, "cores"),
        "monitor_memory": Cost("Memory of the monitor (RSS)", found["memory"], 50e6, "bytes"),
        "monitor_start": Cost("From init until the monitor is up", found["start"], 0.3, "seconds"),
        "import_time": Cost("Time added to import torch", added, 0.02, "seconds"),
    }


def _run_rank(rank: int, world_size: int, init_method: str, seconds: float) -> dict[str, float]:
    began = time.monotonic()
    dist.init_process_group("hangless", init_method, _GROUP_TIMEOUT, world_size, rank)
    found = _measure(began, seconds) if rank == 0 else _act_as_peer(seconds)
    dist.destroy_process_group()
    return found


def _measure(began: float, seconds: float) -> dict[str, float]:
    """On rank 0: measure the monitor's start, its CPU and memory in a busy job, and a waiting rank's CPU."""
    monitor = await_monitor()
    start = time.monotonic() - began
    time.sleep(_SETTLE_DELAY)

    began = time.monotonic()
    used = cpu_seconds(monitor.pid)
    while time.monotonic() < began + seconds:
        dist.all_reduce(torch.zeros(1024))
    busy = (cpu_seconds(monitor.pid) - used) / (time.monotonic() - began)
    memory = monitor.memory_info().rss
    dist.all_reduce(torch.ones(1024))  # The ones tell rank 1 to stop reducing.

    began = time.monotonic()
    used = time.process_time()
    dist.barrier()
    waiting = (time.process_time() - used) / (time.monotonic() - began)
    return {"start": start, "busy": busy, "memory": memory, "waiting": waiting}


def _act_as_peer(seconds: float) -> dict[str, float]:
    """On rank 1: reduce until rank 0 adds something other than zeros, then keep it waiting."""
    tensor = torch.zeros(1024)
    while not tensor[0]:
        dist.all_reduce(tensor)
    time.sleep(seconds)
    dist.barrier()
    return {}


def _time_entry_point() -> float:
    env = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = subprocess.run([sys.executable, "-c", _TIME_ENTRY_POINT], env=env, capture_output=True, text=True)
    if done.returncode:
        raise CommandError(f"the entry point could not be timed\n{done.stderr.strip()}")
    return float(done.stdout.split()[-1])
