"""`hangless bench`: times hangless beside Gloo and Open MPI, and measures what supervision costs.

Read `_bench.py` first, then `_speed.py` for how a call is timed. `_jobs.py` and `_monitors.py` start and
clean up the jobs, for the demo and the scripts in `benchmarks/` too.

The backends take turns in the same processes, their results are checked, and no job leaves a process behind.
"""
