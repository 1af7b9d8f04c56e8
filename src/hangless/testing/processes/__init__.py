"""Starts ranks as fresh processes, by forking them from a server that has already imported torch.

Read `_launch.py` first. The process that calls `launch` is the *caller*. `_fork_server.py` starts its server,
which `system/forks/` provides. `_server_main.py` runs in the server, and `_program.py` inside each rank.

- The caller need not import torch, and nothing here imports it there.
- A rank ends as a script does, with its exit handlers, its threads and its exit code.
- Ranks die with the server, and the server ends with the caller.
- Only the server signals a rank, because only a parent knows that a pid has not been reused.
"""
