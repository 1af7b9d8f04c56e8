"""Moves the bytes of collectives, sends and receives. Private.

Read `_interface.py` first: it says what a group needs of an engine. There are three engines.

- CPU tensors on one host go through shared memory. csrc/ does the work, and `_shm.py` opens it.
- CPU tensors on several hosts go through `multihost/`.
- CUDA tensors are handed to NCCL by `nccl/`.

The last two drive one of torch's backends, and share the bookkeeping in `_tracked.py`. `_cpu.py` turns CPU
tensors into the addresses that the first two take. `_fast_path.py` lists the calls for which C does that.

What always holds:

- Every call is recorded in the rank's ledger, or counted if that is full, before any of its data moves.
- An engine never decides who is at fault. It records what it sees and wakes the watchdog, and a call that
  cannot finish stays pending until the group is stopped.
- A caller waits only on a call of ours, never inside a backend, so stopping the group ends every wait.
- The CPU engines write no output before all ranks have agreed on the call, and none after the call has
  finished or failed.
"""
