"""After any faults, at any moment, a training ends with the bits of one that had none."""

import re

import pytest
from recovered_jobs import check_same_bits, random_faults

pytestmark = pytest.mark.timeout(300)
EVERY_STEP = {"HANGLESS_SNAPSHOT_EVERY": "1"}
MIXED = [
    ["kill", 1, "after the optimizer", 3],
    ["raise", 0, "snapshot", 2],
    ["hang", 1, "after forward", 4],
    ["kill", 0, "restore", 0],
    ["raise", 1, "after the optimizer", 2],
    ["kill", 1, "after the loop", 0],
]


def resumed_steps(ended):
    return [int(step) for step in re.findall(r"^hangless: going on from step (\d+)$", ended.stderr, re.M)]


@pytest.mark.integration
def test_ddp_on_the_backend_goes_on_from_the_newest_snapshot_and_lists_its_faults(tmp_path):
    ended, results = check_same_bits(tmp_path, env=EVERY_STEP, faults=MIXED)
    assert resumed_steps(ended) == [3, 4, 8, 8, 10, 24]
    assert [result["ran"] for result in results] == [[], []]
    last_lines = re.sub(r"on \S+ \(", "on HOST (", re.sub(r"[\d.]+ s ", "TIME ", ended.stderr)).splitlines()[
        -7:
    ]
    assert last_lines == [
        "hangless: the job had 6 faults",
        "  in step 3: rank 1 on HOST (died); cost TIME and 1 step",
        "  in step 4: rank 0 on HOST (raised); cost TIME and 1 step",
        "  in step 8: rank 1 on HOST (absent); cost TIME and 1 step",
        "  in step 8: rank 0 on HOST (died); cost TIME and 1 step",
        "  in step 10: rank 1 on HOST (raised); cost TIME and 1 step",
        "  after the loop: rank 1 on HOST (died); cost TIME and 0 steps",
    ]


@pytest.mark.integration
def test_fsdp_in_watch_mode(tmp_path):
    ended, _ = check_same_bits(
        tmp_path, "--watch", env=EVERY_STEP, parallelism="fsdp", holds_iterator=True, faults=MIXED
    )
    assert resumed_steps(ended) == [3, 4, 8, 8, 10, 24]


def test_ddp_in_watch_mode_with_loader_workers_and_automatic_snapshots(tmp_path):
    check_same_bits(tmp_path, "--watch", workers=1, steps=40, faults=random_faults(1, 5, 2))


def test_tensor_parallel_in_watch_mode(tmp_path):
    check_same_bits(tmp_path, "--watch", env=EVERY_STEP, parallelism="tensor", faults=random_faults(2, 5, 2))


@pytest.mark.parametrize(("parallelism", "seed"), [("ddp", 3), ("fsdp", 4), ("tensor", 5)])
def test_three_ranks_on_the_backend(tmp_path, parallelism, seed):
    env = {"HANGLESS_SNAPSHOT_EVERY": "2"}
    check_same_bits(tmp_path, ranks=3, env=env, parallelism=parallelism, faults=random_faults(seed, 5, 3))
