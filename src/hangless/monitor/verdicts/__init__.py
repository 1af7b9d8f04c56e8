"""Private. Runs the diagnosis, and delivers its verdicts and warnings.

Read `_diagnoser.py` first. It passes what it finds to a `VerdictSink`: on one host that is `_notifier.py`,
and on several it is the coordinator, whose commands reach each host's notifier.

What always holds here:
- The rules are all in `diagnosis/`. This folder only decides when to run them and whom to tell.
- A group's first verdict is final.
- A rank is sent each verdict once, and a warning is logged once for the whole job.
"""
