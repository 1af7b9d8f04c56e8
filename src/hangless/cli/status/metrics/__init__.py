"""`hangless status --prometheus`: running jobs and recent events, as metrics.

Read `_metrics.py` first. `_running.py` measures the running jobs, `_recent.py` reads the event files, and
`_families.py` gives the figures their public names.

What always holds here:

- No label holds a rank, a group or a host, so the number of series does not depend on a job's size.
- A job or a file that cannot be read costs its own figures and one warning, and nothing else.
"""
