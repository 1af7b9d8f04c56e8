"""Private. Reads the ledgers, processes and stacks of the ranks on this host.

Read `_observer.py` first: it turns what it sees into snapshots. The other files build on it.

What always holds here:
- Nothing waits for a rank, which may be frozen. Slow work, such as py-spy, runs on other threads.
- A rank is signalled only through its pidfd, or just after a check that its pid is still its own.
- An error in reading /proc is never taken for a death.
"""
