"""Makes a sample of the formats: `python write_sample.py FOLDER`, with the release that is to write it.

It runs a real job on two made-up hosts, in which every kind of note is written. The folder gets the ledgers,
a report, and what that same release reads from the ledgers. Run it where no path is private.
With HANGLESS_WATCH=1, the job is a watched one on stock Gloo.
"""

import contextlib
import gzip
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._reader import open_ledger

HOSTS = ("node-a", "node-a", "node-b")
HISTORY = 1000


def train(rank, store):
    import torch
    import torch.distributed as dist
    from torch.distributed.distributed_c10d import _new_process_group_helper

    import hangless

    signal.signal(signal.SIGTERM, lambda *_: None)
    dist.init_process_group("hangless", init_method=f"file://{store}", rank=rank, world_size=len(HOSTS))
    for _ in range(220 if rank == 1 else 1):  # With so long a reason, enough for a compaction.
        with hangless.grace(60, "読み込み中" * 40):
            pass
    dist.all_reduce(torch.ones(4))
    if layout.VERSION > 1:  # A side group with a store of its own, which is a second job.
        own_store = dist.PrefixStore("side", dist.FileStore(f"{store}-side"))
        side, _ = _new_process_group_helper(
            len(HOSTS), rank, [], "hangless", own_store, group_name="side", timeout=dist.default_pg_timeout
        )
        side.barrier().wait()
    pair = dist.new_group([0, 1])
    spare = dist.new_group()
    if rank < 2:
        with contextlib.suppress(hangless.CollectiveError):
            dist.all_to_all_single(torch.empty(2), torch.ones(3 - rank), [1, 1], [1, 2 - rank], group=pair)
        dist.barrier(hangless.shrink(pair))
    if rank == 0:
        hangless.abort(spare, "loss is NaN")
    with contextlib.suppress(hangless.CollectiveError):
        dist.barrier(spare)
    dist.barrier()
    if rank == 2:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    with contextlib.suppress(hangless.CollectiveError):
        dist.all_reduce(torch.ones(4))
    if rank == 1 and hasattr(notes, "GpuFailed"):
        note_a_failed_gpu()
    if rank == 0:
        signal.raise_signal(signal.SIGTERM)
        time.sleep(1)
    dist.destroy_process_group()


def note_a_failed_gpu():
    """The GPU and its graph are made up, so that the sample can be written without one."""
    from hangless.rank._job import running_jobs
    from hangless.record._snapshot import Failure, Gpu, GpuFault

    context = running_jobs()[0].context
    gpu = Gpu(1, "NVIDIA H100", "0000:3b:00.0", "6c1f0a52-93d4-7be8-20aa-5d7e41c09b13")
    context.ledger.note(notes.UsesGpus((gpu,)))
    context.ledger.note(notes.CapturedUnseen(0))
    failure = Failure("AcceleratorError", "CUDA error: device-side assert triggered")
    context.gpus.report(GpuFault(time.monotonic(), failure, 1, is_sticky=True, groups=("0/cuda",)))


def train_watched(rank, store):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=len(HOSTS))
    dist.all_reduce(torch.ones(4))
    if rank < 2:
        dist.send(torch.ones(2), 1) if rank == 0 else dist.recv(torch.ones(2), 0)
    dist.monitored_barrier()
    _work = dist.barrier(async_op=True) if rank == 2 else dist.all_reduce(torch.ones(4), async_op=True)
    time.sleep(8)
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1)
    dist.destroy_process_group()


def is_of_main_job(path):
    with contextlib.closing(open_ledger(path)) as ledger:
        return not getattr(ledger.identity, "role", "")


def write(sample):
    def keep(name, data):
        (sample / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))

    sample.mkdir()
    with tempfile.TemporaryDirectory() as root:
        environment = os.environ | {"HANGLESS_DIR": root, "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, str(rank), f"{root}/store"],
                env=environment | {"HANGLESS_HOST_ID": host},
            )
            for rank, host in enumerate(HOSTS)
        ]
        assert [rank.wait(120) for rank in ranks] == [0, 0, -signal.SIGKILL]
        snapshots = []
        for rank in range(len(HOSTS)):
            [path] = (path for path in Path(root).glob(f"*/rank-{rank}.ledger") if is_of_main_job(path))
            keep(path.name, path.read_bytes())
            with contextlib.closing(open_ledger(path)) as ledger:
                snapshots.append(ledger.snapshot(HISTORY))
            if rank == 0:
                keep("report.json", path.with_name("report.json").read_bytes())
        keep("snapshots.json", msgspec.json.encode(snapshots))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        write(Path(sys.argv[1]))
    else:
        (train_watched if os.environ.get("HANGLESS_WATCH") else train)(int(sys.argv[1]), sys.argv[2])
