"""Runs PyTorch's installed `distributed_test` on the backend that BACKEND names, and prints each outcome.

The suite reads that variable on import, so each backend takes a process of its own.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
from quick_exit import quick_exit
from torch.testing._internal.common_distributed import TEST_SKIPS, DistTestCases

from hangless.testing.processes._launch import launch, preload

BACKEND, WORLD_SIZE = os.environ["BACKEND"], int(os.environ["WORLD_SIZE"])
LARGE_WORLD = 8  # For the tests of subgroups.
LIMIT = 60
# On hangless, the ranks of one test in this many go through the whole exit, to show a hang or a crash there.
FULL_EXIT_EVERY = 4

for feature in ("plugin", "ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add(BACKEND)
if BACKEND != "hangless":
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cpu"])

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def run_on_rank(rank, world_size, init_method, name, hosts, full_exit):
    if hosts:
        os.environ["HANGLESS_HOST_ID"] = hosts[rank % len(hosts)]
    ours, _theirs = multiprocessing.Pipe()
    with contextlib.nullcontext() if full_exit else quick_exit():
        Suite._run(rank, name, init_method.removeprefix("file://"), ours)


def outcome_of(name, hosts, full_exit, world_size=WORLD_SIZE):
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
            "WORLD_SIZE": str(world_size),
        }
        with launch(run_on_rank, world_size, name, hosts, full_exit, env=env) as ranks:
            try:
                outcomes = ranks.wait(LIMIT)
            except TimeoutError as error:
                return str(error)
    codes = {outcome.exit_code for outcome in outcomes}
    if TEST_SKIPS["small_worldsize"].exit_code in codes and world_size < LARGE_WORLD:
        return outcome_of(name, hosts, full_exit, LARGE_WORLD)
    if codes & {skip.exit_code for skip in TEST_SKIPS.values()}:
        return "skipped"
    return (
        "passed" if codes == {0} else "".join(outcome.output for outcome in outcomes) or f"exit codes {codes}"
    )


def main():
    preload(__name__, "hangless.c10d._api", "hangless.c10d._create", "torch._dynamo", "tabulate")
    hosts, *names = sys.argv[1:]
    for index, name in enumerate(names or (name for name in dir(Suite) if name.startswith("test_"))):
        full_exit = BACKEND == "hangless" and index % FULL_EXIT_EVERY == 0
        print(json.dumps([name, outcome_of(name, hosts, full_exit)]), flush=True)
