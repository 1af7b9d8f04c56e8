"""500 rounds of a random fault and a restart, in 20 trainings that must each end with the same bits."""

import pytest
from recovered_jobs import check_same_bits, random_faults

ROUNDS_IN_A_JOB = 25


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(20))
def test_a_training_with_random_faults(tmp_path, seed):
    is_watched = seed % 2 == 1
    # On stock Gloo, the order of a sum over more than two ranks depends on DDP's buckets.
    ranks = 2 if is_watched else 2 + seed // 2 % 2
    check_same_bits(
        tmp_path,
        *(["--watch"] if is_watched else []),
        ranks=ranks,
        env={"HANGLESS_SNAPSHOT_EVERY": ("1", "auto", "3", "1", "2")[seed % 5]},
        limit=540,
        parallelism=("ddp", "fsdp", "tensor")[seed % 3],
        steps=100,
        holds_iterator=seed % 4 < 2,
        faults=random_faults(seed, ROUNDS_IN_A_JOB, ranks),
    )
