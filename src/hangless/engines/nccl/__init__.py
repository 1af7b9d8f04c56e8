"""Hands CUDA calls to torch's NCCL backend, and follows them through CUDA events.

Read `_launching.py` first: it records and launches a call. `_polling.py` finds out when the call starts and
ends, and `_communicator.py` owns the backend.

What always holds:

- Nothing here synchronises the device or adds a collective.
- Whatever may wait for the peers on the host, such as connecting or aborting, runs on a thread of ours that
  can be left behind.
- No event is queried while a CUDA graph is being captured, since that would break the capture.
- A failed call runs on until the backend is aborted. The group does that, because an abort releases the
  streams with garbage in the outputs, and the program's threads must be told first.
"""
