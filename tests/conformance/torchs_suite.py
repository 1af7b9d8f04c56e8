"""Runs PyTorch's installed `distributed_test` on the backend that BACKEND names, and prints each outcome.

The suite reads that variable on import, so each backend takes a process of its own.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
from torch.testing._internal.common_distributed import TEST_SKIPS, DistTestCases

from hangless.testing.processes._launch import launch, preload

BACKEND, WORLD_SIZE = os.environ["BACKEND"], int(os.environ["WORLD_SIZE"])
LARGE_WORLD = 8  # For the tests of subgroups.
LIMIT = 60

for feature in ("plugin", "ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add(BACKEND)
if BACKEND != "hangless":
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cpu"])

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def run_on_rank(rank, world_size, init_method, name, hosts):
    if hosts:
        os.environ["HANGLESS_HOST_ID"] = hosts[rank % len(hosts)]
    ours, _theirs = multiprocessing.Pipe()
    Suite._run(rank, name, init_method.removeprefix("file://"), ours)


def outcome_of(name, hosts, world_size=WORLD_SIZE):
    if getattr(getattr(Suite, name), "__unittest_skip__", False):
        return "skipped"
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir", "init_dir"):
            Path(folder, part).mkdir()
        env = {
            "TEMP_DIR": folder,
            "HANGLESS_DIR": folder,
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with launch(run_on_rank, world_size, name, hosts, env=env | {"WORLD_SIZE": str(world_size)}) as ranks:
            try:
                outcomes = ranks.wait(LIMIT)
            except TimeoutError as error:
                return str(error)
    codes = {outcome.exit_code for outcome in outcomes}
    if TEST_SKIPS["small_worldsize"].exit_code in codes and world_size < LARGE_WORLD:
        return outcome_of(name, hosts, LARGE_WORLD)
    if codes & {skip.exit_code for skip in TEST_SKIPS.values()}:
        return "skipped"
    return (
        "passed" if codes == {0} else "".join(outcome.output for outcome in outcomes) or f"exit codes {codes}"
    )


def main():
    preload(__name__, "hangless.c10d._api", "torch._dynamo")
    hosts, *names = sys.argv[1:]
    for name in names or (name for name in dir(Suite) if name.startswith("test_")):
        print(json.dumps([name, outcome_of(name, hosts)]), flush=True)
