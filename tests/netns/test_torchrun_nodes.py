"""An unchanged script under one torchrun on each of two hosts."""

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
