"""Private. Answers `hangless status` with snapshots of a running job.

Read `_server.py` first. It reads this host through `_local.py`, and any other hosts through `_remote.py`.
One such reading of the whole job is called a query.

What always holds here:
- Looking changes nothing: no stack that is collected only for a query reaches a verdict or a report.
- A client never learns the job's secret.
- The client may be of another release, so the tags and field names of the messages stay as they are.
"""
