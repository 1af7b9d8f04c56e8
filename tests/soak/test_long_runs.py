"""Too long for the ordinary suite: `make soak` runs these."""

import itertools
import os
import random
import subprocess
import sys
import time

import never_alarms
import pytest
import watched_programs
from churn import churn

from hangless.telemetry._files import event_files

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


def check_for_ten_minutes(programs, check, root):
    sizes, end = random.Random(0), time.monotonic() + OVERLOAD_SECONDS
    for count, program in enumerate(itertools.cycle(programs)):
        if time.monotonic() > end:
            print(f"\n{count} jobs, no alarm")
            return
        check(program, sizes)
        # The jobs share a root, and the events of each are compared with its own output.
        for path in event_files(root):
            path.unlink()


@pytest.mark.uses_dynamo
@pytest.mark.timeout(OVERLOAD_SECONDS + 180)
def test_ten_minutes_of_healthy_jobs_under_overload_raise_no_alarm(jobs, overload):
    def check(program, sizes):
        never_alarms.check(jobs, program, sizes.choice([2, 3, 4, 8]))

    check_for_ten_minutes(never_alarms.PROGRAMS, check, jobs.folder)


@pytest.mark.uses_dynamo
@pytest.mark.timeout(OVERLOAD_SECONDS + 180)
def test_nor_do_they_under_watch(watched, overload):
    def check(program, sizes):
        watched_programs.check_healthy(watched, program, sizes.choice([2, 3, 4, 8]), is_overloaded=True)

    check_for_ten_minutes(watched_programs.HEALTHY, check, watched.folder)
