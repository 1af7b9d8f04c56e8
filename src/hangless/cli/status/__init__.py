"""`hangless status`: shows what the ranks of a running job are doing.

Read `_status.py` first. `_jobs.py` finds the jobs, `_source.py` takes snapshots of one, `_report.py` turns a
snapshot into what `--json` prints, and `_text.py` prints that for people. `outside/` is `--pid`, for
a job that was started without hangless, and `metrics/` is `--prometheus`, whose alert rules are `alerts.yml`.

Looking must not disturb the job: the command writes to none of its files, and works without its monitor.
Nothing here imports torch.
"""
