"""3,000 random jobs, each of which must end with the verdict on its planted fault, or in silence."""

import pytest
import random_programs
import watched_programs


@pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
@pytest.mark.parametrize("seed", range(1000))
def test_a_random_program(jobs, seed, hosts):
    random_programs.check(jobs, seed, hosts)


@pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
@pytest.mark.parametrize("seed", range(500))
def test_a_watched_random_program(watched, seed, hosts):
    watched_programs.check_random(watched, seed, hosts)
