"""Private. Where events go: a file on each host, and the user's `on_verdict` command.

Read `_publisher.py` first. `record/_events.py` has the format.

What always holds here:

- Nothing here raises into a job or blocks it for long. A disk or a command that fails costs one warning.
- Files and commands are handled on a thread of their own: never on a watchdog, or under the job lock.
- No text goes through a shell, and nothing here imports torch.
"""
