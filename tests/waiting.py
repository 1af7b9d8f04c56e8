"""Waits for a condition. It needs no torch."""

import time

# Far below the default group timeout, so a fault that only the timeout catches fails its test.
LIMIT = 30


def until(condition):
    deadline = time.monotonic() + LIMIT
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
