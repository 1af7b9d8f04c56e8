"""The job of `snapshots.py`. It times each step, and the gap before it, in which `steps` works.

The first snapshots pay for their pages, and the automatic interval then can wait for minutes.
So a first attempt takes them at once and is killed. The loop that is timed runs in the second.
Each rank writes its times to JSON files in the job's folder.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training
from recovery_jobs.timings import FIRST_SNAPSHOTS, Lap, steady_laps
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import hangless

# With Adam's two moments, that is 1 GiB.
WIDTH, LAYERS, BATCH = 2116, 20, 16
# The loop ends when its steady part has this many snapshots and seconds.
STEADY_SNAPSHOTS, STEADY_SECONDS = 4, 8
PLAIN_SECONDS = 4
SAVES = 3


class SnapshotCounter:
    """An object without state. Each snapshot asks it for its state once."""

    def __init__(self) -> None:
        self.count = 0

    def state_dict(self) -> dict:
        self.count += 1
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


class Workload:
    """A model under DDP, its optimizer and one batch."""

    def __init__(self, model_name: str, optimizer_name: str) -> None:
        if model_name == "large":
            blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS))
            module = nn.Sequential(*blocks)
            self._inputs, self._labels = torch.randn(BATCH, WIDTH), torch.randint(WIDTH, (BATCH,))
        else:
            module = training.transformer()
            self._inputs = torch.randint(training.WORDS, (training.BATCH, training.LENGTH))
            self._labels = self._inputs.roll(1).flatten()
        self.model = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        self.optimizer = getattr(torch.optim, optimizer_name)(self.model.parameters(), 1e-5)

    def step(self) -> None:
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(self._inputs).flatten(0, -2), self._labels).backward()
        self.optimizer.step()

    def state_bytes(self) -> int:
        moments = (tensor for state in self.optimizer.state.values() for tensor in state.values())
        return sum(tensor.nbytes for tensor in (*self.model.state_dict().values(), *moments))


class LoopTimer:
    """Times the loops of one workload."""

    def __init__(self, workload: Workload, launcher: psutil.Process) -> None:
        self._workload = workload
        self._launcher = launcher
        self._counter = SnapshotCounter()

    def on_range(self) -> list[Lap]:
        return self._time(range(sys.maxsize), lambda laps: seconds_of(laps) > PLAIN_SECONDS)

    def under_steps(self, is_enough: Callable[[list[Lap]], bool]) -> list[Lap]:
        model, optimizer = self._workload.model, self._workload.optimizer
        return self._time(
            hangless.steps(10**9, model=model, optimizer=optimizer, counter=self._counter), is_enough
        )

    def _launcher_cpu(self) -> float:
        times = self._launcher.cpu_times()
        return times.user + times.system

    def _time(self, numbers: Iterable[int], is_enough: Callable[[list[Lap]], bool]) -> list[Lap]:
        """Train until rank 0 finds the laps enough."""
        laps: list[Lap] = []
        snapshots, cpu, ended = self._counter.count, self._launcher_cpu(), time.perf_counter()
        for _ in numbers:
            began = time.perf_counter()
            self._workload.step()
            in_step = time.perf_counter() - began
            cpu_before, cpu = cpu, self._launcher_cpu()
            laps.append(Lap(began - ended, in_step, self._counter.count > snapshots, cpu - cpu_before))
            should_stop = torch.tensor([float(is_enough(laps))])
            dist.broadcast(should_stop, 0)
            if should_stop:
                break
            snapshots, ended = self._counter.count, time.perf_counter()
        return laps


def seconds_of(laps: list[Lap]) -> float:
    return sum(lap.seconds for lap in laps)


def time_async_save(workload: Workload, folder: Path, stager: DefaultStager | None) -> list[float]:
    """The seconds for which each call but the first holds up the loop. Its writing ends before the next."""
    seconds = []
    for _ in range(1 + SAVES):
        workload.step()
        writer = dcp.FileSystemWriter(folder / "checkpoint", sync_files=False)
        began = time.perf_counter()
        state = {"model": workload.model.state_dict(), "optimizer": workload.optimizer.state_dict()}
        # Under a key of its own, no rank's state is left out as a copy of another's.
        saving = dcp.async_save({f"rank{dist.get_rank()}": state}, storage_writer=writer, async_stager=stager)
        seconds.append(time.perf_counter() - began)
        saving.result(timeout=60)
    return seconds[1:]


def time_async_saves(workload: Workload, folder: Path) -> dict[str, list[float]]:
    # The other options are for a GPU, or for a process that writes. A stager that is kept reuses its memory.
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )
    seconds = {
        "async_save": time_async_save(workload, folder, None),
        "async_save, one stager kept": time_async_save(workload, folder, stager),
    }
    stager.close()
    return seconds


def take_first_snapshots(folder: Path, timer: LoopTimer) -> None:
    """Save the times of the first snapshots, and end the attempt from inside its loop."""

    def end_after_them(laps: list[Lap]) -> bool:
        if len(seconds := [lap.in_next for lap in laps if lap.has_snapshot]) == FIRST_SNAPSHOTS:
            (folder / f"first{dist.get_rank()}.json").write_text(json.dumps(seconds))
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return False

    timer.under_steps(end_after_them)


def time_loops(timer: LoopTimer, limit: float) -> dict[str, list[Lap]]:
    def is_enough(laps: list[Lap]) -> bool:
        steady = steady_laps(laps)
        has_snapshots = sum(lap.has_snapshot for lap in steady) >= STEADY_SNAPSHOTS
        return (has_snapshots and seconds_of(steady) > STEADY_SECONDS) or seconds_of(laps) > limit

    return {"laps": timer.under_steps(is_enough), "plain": timer.on_range()}


def main(folder: Path, model_name: str, optimizer_name: str, limit: float) -> None:
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_first_attempt:
        os.environ["HANGLESS_SNAPSHOT_EVERY"] = "1"
    dist.init_process_group("gloo")
    workload = Workload(model_name, optimizer_name)
    timer = LoopTimer(workload, psutil.Process(int((folder / "launcher.pid").read_text())))
    if is_first_attempt:
        take_first_snapshots(folder, timer)
    times = time_loops(timer, limit)
    saves = time_async_saves(workload, folder) if model_name == "large" else {}
    result = {**times, "bytes": workload.state_bytes(), "saves": saves}
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4]))
