"""Healthy programs that look like faults get no verdict. The programs are in `never_alarms.py`."""

import never_alarms
import pytest


@pytest.mark.parametrize("program", never_alarms.PROGRAMS)
@pytest.mark.uses_dynamo
def test_no_alarm(jobs, program):
    never_alarms.check(jobs, program, 3)


def test_eight_ranks_share_the_cores(jobs):
    never_alarms.check(jobs, never_alarms.asynchronous_in_different_orders, 8)
