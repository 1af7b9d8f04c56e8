"""Times the same trivial tests on our harness and on PyTorch's two, each in a pytest run of its own.

    python benchmarks/harness.py [--tests 20] [--ranks 2] [--backend hangless] [--repeats 3]

PyTorch's classes run on Gloo, and need the `expecttest` package.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFTEST = """
import collections, json

seconds = collections.Counter()

def pytest_runtest_logreport(report):
    seconds[report.nodeid] += report.duration

def pytest_sessionfinish():
    with open("seconds.json", "w") as file:
        json.dump(list(seconds.values()), file)
"""
COMMON = """
import torch
import torch.distributed as dist

def check():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == {ranks}
"""
OURS = """
import pytest

@pytest.mark.ranks({ranks}, backend="{backend}")
class TestSums:
"""
SPAWN_PER_TEST = """
from torch.testing._internal import common_distributed

class TestSums(common_distributed.MultiProcessTestCase):
    world_size = {ranks}

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def check_in_new_group(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        check()
        dist.destroy_process_group()
"""
POOLED = """
from torch.testing._internal import common_distributed

class TestSums(common_distributed.MultiProcContinuousTest):
    world_size = {ranks}

    @classmethod
    def backend_str(cls):
        return "gloo"
"""


def measure(header: str, body: str, options: argparse.Namespace) -> tuple[float, float]:
    """The seconds that the whole pytest process took, and the median of its tests after the first."""
    tests = "".join(f"\n    def test_{number}(self):\n        {body}\n" for number in range(options.tests))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conftest.py").write_text(CONFTEST)
        (folder / "test_sums.py").write_text((COMMON + header).format(**vars(options)) + tests)
        start = time.perf_counter()
        run = subprocess.run(
            [sys.executable, "-m", "pytest", "-q"], cwd=folder, capture_output=True, text=True
        )
        total = time.perf_counter() - start
        if run.returncode != 0:
            sys.exit(run.stdout + run.stderr)
        return total, statistics.median(json.loads((folder / "seconds.json").read_text())[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tests", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", default="hangless")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.tests < 2 or options.repeats < 1:
        parser.error("it takes at least 2 tests and 1 repeat")

    ours, replacing = f"pytest.mark.ranks on {options.backend}", "replacing"
    suites = {
        ours: (OURS, "check()"),
        "MultiProcContinuousTest": (POOLED, "check()"),
        "MultiProcessTestCase": (SPAWN_PER_TEST, "self.check_in_new_group()"),
        # A test that destroys its group makes the next one start on a new pool.
        replacing: (OURS, "check(); dist.destroy_process_group()"),
    }
    rounds = [
        {name: measure(*suite, options) for name, suite in suites.items()} for _ in range(options.repeats)
    ]
    total = {name: statistics.median(times[name][0] for times in rounds) for name in suites}
    each = {name: statistics.median(times[name][1] for times in rounds) for name in suites}

    print(f"{options.tests} tests on {options.ranks} ranks")
    print(f"{'':32}{'whole run':>12}{'vs ours':>10}{'later test':>14}{'vs ours':>10}")
    for name in suites:
        if name != replacing:
            whole = f"{total[name]:10.2f} s{total[name] / total[ours]:9.1f}x"
            print(f"{name:32}{whole}{each[name] * 1000:11.1f} ms{each[name] / each[ours]:9.1f}x")
    print(f"Replacing a pool: {each[replacing] - each[ours]:.3f} s")


if __name__ == "__main__":
    main()
