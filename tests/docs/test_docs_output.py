"""Samples of output. Those of causes.md must match the diagnosis to the letter, the rest a job in shape."""

import os
import re
import time

import torch
import torch.distributed as dist
from command_line import invoke
from doc_blocks import covers, shape
from gpu_jobs import on_gpu, warm_up
from jobs import LONG, is_waiting, until
from snapshot_builder import NOW, SAVE, Scene

from hangless.record._snapshot import Failure, Frame, Gpu, GpuFault, Kind, Site, Stacks, Thread
from hangless.record._traces import with_stacks
from hangless.record._verdict import Cause

VICTIMS = [0, 1, 3]


def after_40_steps(size=4):
    return Scene(size, description="dp").view(range(size), issued=39).done(range(size))


def message(scene, cause, culprits, group="world"):
    return scene.failure(cause, culprits, [group]).verdict.message + "\n"


@covers("docs/reference/causes.md", "called a different collective")
def test_the_sample_of_a_mismatch(block):
    scene = after_40_steps().call(VICTIMS).call(2, Kind.BROADCAST, dtype="int64", count=1, peer=0, site=SAVE)
    assert block.text == message(scene, Cause.MISMATCH, [2])


@covers("docs/reference/causes.md", "deadlock:")
def test_the_sample_of_a_deadlock(block):
    scene = after_40_steps().call(VICTIMS).call(2, Kind.RECV, peer=0, site=SAVE).threads(range(4))
    assert block.text == message(scene, Cause.DEADLOCK, [2])


def thread(name, text):
    frames = re.findall(r"(\S+):(\d+) in (\S+)", text)
    return Thread(name, tuple(Frame(f"/home/me/{file}", int(line), inside) for file, line, inside in frames))


@covers("docs/reference/causes.md", "did not come")
def test_the_sample_of_an_absence(block):
    main, worker = block.text.partition("Its last call")[0].split("worker")
    stacks = {"main": thread("MainThread", main), "workers": (thread("pid 4230", worker),), "moving": False}
    scene = after_40_steps().call(VICTIMS, waited=60.0).threads(2, **stacks)
    assert block.text == message(scene, Cause.ABSENT, [2])


@covers("docs/reference/lines.md", "Their stacks part")
def test_the_sample_of_lines_beneath_a_trainer(block):
    def frame(file, line, function):
        is_library = "/" in file
        return Frame(f"/venv/site-packages/{file}" if is_library else file, int(line), function, is_library)

    scene = Scene(2, description="default_pg").view(range(2), issued=7)
    shown = block.text.partition("Their stacks part")[2].replace("...", "accelerate/gather.py:1 in gather")
    common, *sides = re.split(r"rank \d", shown)
    calls = {"kind": Kind.ALL_GATHER, "count": 8}, {"count": 161}
    for rank, (side, call) in enumerate(zip(sides, calls, strict=True)):
        frames = tuple(frame(*found) for found in re.findall(r"(\S+):(\d+) in ([\w<>]+)", common + side))
        scene.call(
            rank, site=Site(frames[-1].file, frames[-1].line, frames[-1].function, library=True), **call
        )
        trace = Stacks(NOW, (Thread("MainThread", frames),))
        scene.set(rank, operations=with_stacks(scene.ranks[rank].operations, trace))
    assert block.text == message(scene, Cause.MISMATCH, [])


@covers("docs/reference/causes.md", "cannot be reached")
def test_the_sample_of_a_lost_host(block):
    scene = after_40_steps(16).call(range(8), waited=15.2).silent(range(8, 16), 15.2, host="node1")
    assert block.text == message(scene, Cause.UNREACHABLE, range(8, 16))


@covers("docs/reference/causes.md", "cannot be trusted")
def test_the_sample_of_a_mismatch_on_streams(block):
    twin = "world/cuda"
    scene = Scene(4, description="dp").group(twin, range(4), description="dp", issued=39)
    for ranks, digest, count in [(range(4), 5, 1024), (VICTIMS, 6, 1024), (2, 7, 512)]:
        scene.done(ranks, group=twin, on_stream=True, tag=digest, count=count)
    assert block.text == message(scene, Cause.MISMATCH, [2], twin)


@covers("docs/reference/causes.md", "had a CUDA error")
def test_the_sample_of_a_cuda_error(block):
    twin = "world/cuda"
    scene = Scene(4, description="dp").group(twin, range(4), description="dp", issued=39)
    scene.done(range(4), group=twin, on_stream=True).call([0, 2, 3], group=twin, on_stream=True)
    gpu = Gpu(0, "NVIDIA H100", "0000:3b:00.0", "6c1f0a52-93d4-7be8-20aa-5d7e41c09b13")
    failure = Failure("AcceleratorError", "CUDA error: device-side assert triggered")
    scene.set(1, gpus=(gpu,), gpu_faults=(GpuFault(95.0, failure, 0, True, (twin,)),))
    assert block.text == message(scene, Cause.RAISED, [1], twin)


def abandons_a_call(rank):
    for _ in range(2):  # With the job's own, the sample's three finished calls.
        warm_up()
    if rank == 1:
        time.sleep(LONG)
    dist.all_reduce(on_gpu([1]))
    dist.destroy_process_group()


@covers("docs/reference/gpus.md", "aborted group")
def test_the_sample_of_an_abort(block, gpus):
    [outcome] = gpus.run(abandons_a_call, 2, ranks=[0], abort_timeout=gpus.abort_timeout)
    [line] = re.findall("hangless: aborted group.*", outcome.output)
    assert outcome.exit_code == 0, outcome.output
    assert shape(block.text) == shape(re.sub("(?<=reason: ).+", "...", line))


def lags(rank, folder, steps):
    """Rank 2 comes to each call only once all others wait in it, and never to the last."""
    pids = [None] * 4
    dist.all_gather_object(pids, os.getpid())
    for step in range(steps + 1):
        if rank == 2:
            for other in VICTIMS:
                until((folder / f"{other}-{step}").exists)
                until(lambda pid=pids[other]: is_waiting(pid, folder / "jobs", "all_reduce"))
        (folder / f"{rank}-{step}").touch()
        if (rank, step) == (2, steps):
            time.sleep(LONG)
        dist.all_reduce(torch.ones(4160))


@covers("docs/how-to/inspect-a-live-job.md", "Straggler:")
def test_the_sample_of_status(block, jobs, tmp_path):
    steps = 24
    ranks = jobs.start(lags, 4, tmp_path, steps, hosts="aabb")
    until((tmp_path / f"2-{steps}").exists)

    def look():
        """Monitors may be slower to start and to meet than the job."""
        result = invoke("status", ranks.pids[0], "--stacks")
        assert result.exit_code == 0, result.output
        return not result.stderr and result.stdout

    real = re.sub(r"(?<=hosts): .*", ": train.py", until(look)).replace("host-b", "node-b")
    (ours, our_stacks), (theirs, their_stacks) = (
        text.split("innermost last:") for text in (block.text, real)
    )
    assert shape(ours) == shape(theirs)
    # These ranks share their outer frames, so their branches are indented further.
    assert set(map(str.strip, shape(our_stacks))) <= set(map(str.strip, shape(their_stacks))), real
