"""Too long for the ordinary suite: `make soak` runs these."""

import itertools
import os
import random
import subprocess
import sys
import time

import never_alarms
import pytest
from churn import churn

pytestmark = pytest.mark.full_exit

ROUNDS = 1000
OVERLOAD_SECONDS = 600


@pytest.mark.timeout(900)
def test_a_thousand_rounds_of_create_work_and_destroy(jobs):
    for rank, outcome in enumerate(jobs.start(churn, 4, ROUNDS, 2, timeout=None).wait(800)):
        assert outcome.exit_code == 0, outcome.traceback
        warm, last = outcome.value
        print(
            f"\nrank {rank}: threads {warm.threads} -> {last.threads}, descriptors {len(warm.files)} -> "
            f"{len(last.files)}, memory {warm.memory / 2**20:.1f} -> {last.memory / 2**20:.1f} MiB"
        )


@pytest.fixture
def overload():
    spin = f"import time\nend = time.monotonic() + {2 * OVERLOAD_SECONDS}\nwhile time.monotonic() < end: pass"
    hogs = [subprocess.Popen([sys.executable, "-S", "-c", spin]) for _ in range(2 * os.cpu_count())]
    yield
    for hog in hogs:
        hog.kill()
        hog.wait()


@pytest.mark.uses_dynamo
@pytest.mark.timeout(OVERLOAD_SECONDS + 180)
def test_ten_minutes_of_healthy_jobs_under_overload_raise_no_alarm(jobs, overload):
    sizes, end = random.Random(0), time.monotonic() + OVERLOAD_SECONDS
    for count, program in enumerate(itertools.cycle(never_alarms.PROGRAMS)):
        if time.monotonic() > end:
            print(f"\n{count} jobs, no alarm")
            return
        never_alarms.check(jobs, program, sizes.choice([2, 3, 4, 8]))
