"""Scripts under one launcher on each of two hosts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from virtual_hosts import INTERFACE

SCRIPT = Path(__file__).parent / "scripts" / "train_on_nodes.py"


def test_two_nodes_train_with_ddp_as_on_gloo(network, tmp_path):
    hosts = network.build(2)
    env = os.environ | {
        "HANGLESS_DIR": str(tmp_path),
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "OMP_NUM_THREADS": "1",
    }
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        f"--master-addr={hosts[0].address}",
    ]
    nodes = [
        subprocess.Popen(
            host.command(*torchrun, f"--node-rank={index}", f"--nproc-per-node={2 - index}", SCRIPT),
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, host in enumerate(hosts)
    ]
    results = []
    for node in nodes:
        output, errors = node.communicate(timeout=100)
        assert node.returncode == 0, errors
        assert "hangless" not in errors
        results += map(json.loads, output.splitlines())
    assert [result["host"] for result in results] == ["node0", "node0", "node1"]
    for result in results:
        assert result["ours"] == results[0]["ours"] == pytest.approx(result["gloo"], abs=1e-5)
    assert not list(tmp_path.iterdir())


FAILS_TWICE = """
import os, signal, time
import torch.distributed as dist
import hangless

is_first_attempt = not os.path.exists("saving")
dist.init_process_group("hangless")
dist.barrier()
if dist.get_rank() == (1 if is_first_attempt else 0):
    os.kill(os.getpid(), signal.SIGKILL if is_first_attempt else signal.SIGTERM)
try:
    dist.barrier()
except hangless.CollectiveError:
    if is_first_attempt:
        open("saving", "w").close()
        time.sleep(8)  # The other host is back meanwhile, and waits to join.
        print("saved", flush=True)
        time.sleep(600)
    raise
"""


def test_a_host_that_rejoins_cuts_no_grace_short_and_leaves_no_old_verdict(network, tmp_path):
    hosts = network.build(2)
    (tmp_path / "train.py").write_text(FAILS_TWICE)
    env = os.environ | {"HANGLESS_DIR": str(tmp_path / "jobs"), "GLOO_SOCKET_IFNAME": INTERFACE}
    run = [sys.executable, "-m", "hangless", "run", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-id=job"]
    run += [f"--rdzv-endpoint={hosts[0].address}:29500", "--shutdown-grace=12"]
    nodes = [
        subprocess.Popen(
            host.command(
                *run,
                f"--rdzv-conf=is_host={1 - index}",
                f"--local-addr={host.address}",
                f"--max-restarts={index}",
                "train.py",
            ),
            cwd=tmp_path,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index, host in enumerate(hosts)
    ]
    output, _ = [node.communicate(timeout=100)[0] for node in nodes]
    first, restart, second = output.partition("hangless: starting the ranks again")
    assert "saved" in first, output
    assert restart, output
    assert "hangless: rank 1 died of SIGKILL" in first
    assert "hangless: rank 0 died of SIGTERM" in second
    assert "SIGKILL" not in second
