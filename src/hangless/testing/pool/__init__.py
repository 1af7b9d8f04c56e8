"""Pools of ranks that stay alive between tests, with their default group ready.

Read `_pool.py` first. The caller holds a `Pool`, whose `Stepper` sends requests and collects the replies.
Each rank holds a `Worker`. Nothing here knows pytest or unittest.

- The caller waits for a reply only until a timeout, so a rank that hangs or dies fails just its own test.
- A pool is reused only if its ranks have shown that the default group is as it was before the test.
"""
