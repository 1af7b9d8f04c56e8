"""`hangless run`: torchrun's launcher, with a supervisor that decides when ranks are ended and restarted.

Read `_command.py` first, and then `_supervisor.py`, which serves every job. `_recovery.py` extends it for a
job that uses `hangless.steps`. `_events.py` publishes what they decide. `_container.py` and
`_termination_log.py` serve a job in a container.

- The launcher signals only its own children, and reaps none until the supervisor lets it.
- A job that does not use `steps` restarts as it would under torchrun.
"""
