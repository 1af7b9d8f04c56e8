"""Recovery: snapshots of a training loop's state, from which a restarted job goes on.

Read `_messages.py` first. It defines the *keeper* and the *round*.

- `state/` turns the program's objects into bytes, and back.
- `keeper/` holds those bytes outside the ranks: in memory, on another host and on disk.
- `loop/` is `hangless.steps`, inside a rank.
- `warm/` starts ranks from a process that has done their imports.

The launcher's policy, such as when to restart, is in `cli/run/`.

Invariants:
- A snapshot is taken only between steps, and makes no collective call.
- Once all ranks have had a snapshot in common, they always have one.
- A healthy loop never waits for a peer without a time limit, and never fails because a snapshot was lost.
"""
