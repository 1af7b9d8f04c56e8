"""Private. Supervision inside a rank: its ledger, its watchdog, and the state of each of its groups.

Read `_supervised.py` first, then `_job.py` and `_watchdog.py`.

What always holds here:
- Nothing knows an engine. A group's calls are seen through `CallSource`, whoever moves their bytes.
- One reentrant lock, the job lock (`context.ledger.lock`), guards the job and all its groups.
- A group gets at most one verdict, and keeps it.
- Closing takes a bounded time, whatever the peers do.
- Losing the monitor or the disk costs detail in a verdict, and never harms a healthy job.
"""
