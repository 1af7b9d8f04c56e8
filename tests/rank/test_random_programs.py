"""A slice of `make soak`, and the seeds on which it has failed."""

import pytest
import random_programs


@pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
@pytest.mark.parametrize("seed", range(8))
def test_the_planted_verdict_or_silence(jobs, seed, hosts):
    random_programs.check(jobs, seed, hosts)
