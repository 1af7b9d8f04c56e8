"""Private. The half of a group that serves CUDA tensors, through NCCL.

Read `_group.py` first, then `_async_errors.py`. `_replays.py` follows CUDA graphs.

What always holds here:
- An abort of NCCL lets the streams go on with garbage. So the threads that could read it are given
  their error before the abort.
- Aborts run at the same time, each on a thread of its own, and are awaited for a bounded time.
"""
