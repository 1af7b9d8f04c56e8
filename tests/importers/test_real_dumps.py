"""Dumps that torch's own Gloo writes, and the real `torchfrtrace` on what we export."""

import contextlib
import gzip
import os
import runpy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from explaining import explain, invoke, refusal
from published import besides_events

import hangless
from hangless.cli.bench._monitors import JOB_MARK_VARIABLE, await_monitor, end_monitors
from hangless.testing.processes._launch import launch

TIMEOUT = 60
FAULTS = {
    "healthy": (None, []),
    "absent": ("absent", [2]),
    "mismatch": ("mismatch", [2]),
    "cycle": ("deadlock", [2]),
    "timed out": ("absent", [2]),
}


def every_call(rank):
    one, three = torch.ones(4), [torch.ones(4) for _ in range(3)]
    dist.all_reduce(one)
    dist.broadcast(one, 1)
    dist.reduce(one, 1)
    dist.all_gather(three, one)
    dist.reduce_scatter(one, three)
    dist.gather(one, three if rank == 0 else None, 0)
    dist.scatter(one, three if rank == 0 else None, 0)
    dist.all_to_all_single(torch.ones(3), torch.ones(3))
    dist.barrier()


def play_on_gloo(rank, world_size, init_method, fault, folder):
    """One rank of a Gloo job that runs into `fault` and then writes its dumps to `folder`."""
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size)
    store = dist.FileStore(str(folder / ".store"), -1)
    pair, other = dist.new_group([0, 1]), dist.new_group()
    for _ in range(4):  # The ring wraps, at another place on rank 2.
        dist.all_reduce(torch.ones(2), group=other)
        if rank < 2:
            dist.all_reduce(torch.ones(2), group=pair)
        every_call(rank)
    # Gloo marks a call as retired a moment after it has woken the caller.
    while b'"retired":false' in torch._C._distributed_c10d._dump_fr_trace_json():
        os.sched_yield()
    if fault == "timed out" and rank < 2:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.3)
        with contextlib.suppress(RuntimeError):
            dist.group.WORLD.allreduce([torch.ones(4)], options).wait()
    elif fault != "healthy" and rank < 2:
        dist.all_reduce(torch.ones(4), async_op=True)
    elif fault == "mismatch":
        dist.broadcast(torch.ones(4), 0, async_op=True)
    elif fault == "cycle":
        dist.all_reduce(torch.ones(4), group=other, async_op=True)
    with_frames = (fault, rank) == ("absent", 0)  # Torch imports its compiler for them, which takes seconds.
    (folder / f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace(True, with_frames))
    (folder / f"trace_{rank}.json").write_bytes(torch._C._distributed_c10d._dump_fr_trace_json())
    store.set(str(rank), "dumped")
    store.wait(["0", "1", "2"])
    os._exit(0)


@pytest.mark.parametrize("fault", FAULTS)
def test_gloos_dumps(fault, tmp_path):
    env = {"TORCH_FR_BUFFER_SIZE": "25", "GLOO_SOCKET_IFNAME": "lo"}
    with launch(play_on_gloo, 3, fault, tmp_path, env=env) as ranks:
        assert [outcome.output for outcome in ranks.wait(TIMEOUT) if outcome.exit_code] == []
    for pattern in ("trace_?", "*.json"):
        found = explain(*tmp_path.glob(pattern))
        assert (found["cause"], found["culprits"]) == FAULTS[fault], found["message"]
    found = explain(tmp_path)
    assert (found["warnings"], found["world_size"]) == ([], 3)
    assert ("test_real_dumps.py:" in found["message"]) == (fault == "absent")
    if fault in ("absent", "timed out"):
        found = explain(tmp_path / "trace_0", tmp_path / "trace_2")
        assert (found["cause"], found["culprits"]) == ("absent", [2]), found["message"]
        found = explain(tmp_path / "trace_0", tmp_path / "trace_1")
        # Before torch 2.16, nothing in these two dumps shows that there is a rank 2.
        assert found["culprits"] == [2] or "it is at least 2" in found["message"], found["message"]


def play_on_hangless(rank, world_size, init_method):
    """One rank of a hangless job that ends in a mismatch on rank 1."""
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    await_monitor()
    pair = dist.new_group([0, 1])
    for _ in range(4):
        if rank < 2:
            dist.all_reduce(torch.ones(2), group=pair)
        every_call(rank)
    with contextlib.suppress(hangless.CollectiveError):
        dist.all_reduce(torch.ones(8 if rank == 1 else 4))


@pytest.fixture(scope="module")
def hangless_job(tmp_path_factory):
    """The folder with the report and the ledgers of `play_on_hangless`."""
    root = tmp_path_factory.mktemp("ours")
    env = {"HANGLESS_DIR": str(root), JOB_MARK_VARIABLE: str(root), "HANGLESS_BUFFER_SIZE": "25"}
    try:
        with launch(play_on_hangless, 3, env=env) as ranks:
            ranks.wait(TIMEOUT)
    finally:
        end_monitors(str(root))
    (folder,) = besides_events(root)
    return folder


def run_torchfrtrace(rank, world_size, init_method, folder):
    """Run the tool as `python -m` would, in a process that has imported torch already."""
    sys.argv[1:] = [str(folder)]
    runpy.run_module("torch.distributed.flight_recorder.fr_trace", run_name="__main__")


@pytest.mark.integration
def test_torchfrtrace_reads_what_we_export(hangless_job, tmp_path):
    pytest.importorskip("tabulate")
    assert invoke(hangless_job, "--export-dumps", tmp_path).exit_code == 1
    with launch(run_torchfrtrace, 1, tmp_path) as ranks:
        (outcome,) = ranks.wait(TIMEOUT)
    assert outcome.exit_code == 0, outcome.output
    assert outcome.output.count("sequence number") == 1, outcome.output
    assert "Collective sequence number: 37 has errors" in outcome.output
    assert "Culprit rank 1; Error type: SIZE_OR_SYNTAX_MISMATCH" in outcome.output


@pytest.mark.parametrize("files", ["report.json", "*.ledger"])
def test_an_export_gives_the_same_verdict(hangless_job, tmp_path, files):
    explain(*hangless_job.glob(files), "--export-dumps", tmp_path)
    found = explain(tmp_path)
    assert (found["source"], found["cause"], found["culprits"]) == ("dumps", "mismatch", [1])
    assert "not empty" in refusal(hangless_job, "--export-dumps", tmp_path)


@pytest.mark.parametrize("name", ["report.json", "rank-0.ledger"])
def test_our_own_files_may_be_gzipped_and_piped_and_make_a_page(hangless_job, tmp_path, name):
    found = explain(
        "-", "--html", tmp_path / "page.html", input=gzip.compress((hangless_job / name).read_bytes())
    )
    assert (found["culprits"], found["files"]) == ([1], ["standard input"])
    assert "rank 1 called all_reduce with different arguments" in (tmp_path / "page.html").read_text()
