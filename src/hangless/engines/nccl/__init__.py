"""Hands CUDA calls to torch's NCCL backend, and follows them through CUDA events.

Read `_launching.py` first: it records and launches a call, which `_call.py` describes. `_polling.py` finds
out when the call starts and ends, and `_communicator.py` owns the backend.

What always holds:

- Nothing here synchronises the device or sends anything of its own.
- Creating a communicator and aborting it may never return, so both run on threads that can be left behind.
- No abort frees a blocking communicator while a thread is inside NCCL.
- Events are queried only where that cannot ruin the capture of a CUDA graph.
- A failed call runs on until the backend is aborted. The group does that, because an abort releases the
  streams with garbage in the outputs, and the program's threads must be told first.
"""
