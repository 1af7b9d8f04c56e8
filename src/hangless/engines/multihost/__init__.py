"""Moves CPU tensors between hosts: shared memory inside each host, Gloo's sends and receives between them.

Read `_comm.py` first. A collective begins with an exchange of headers (`_headers.py`), and its data then
moves in steps (`_algorithms.py`). Sends and receives have a protocol of their own (`_p2p.py`).

What always holds:

- Gloo is given no size that the ranks have not agreed on, because unequal sizes make it end the process.
- Gloo receives only into our own staging buffers, because it cannot be made to stop writing.
- Our Python threads copy to and from a user's tensor only inside the `Gate`, which is shut before a call
  fails. Gloo may send straight from that tensor, and the shared-memory steps are stopped separately.
- Only our own threads wait inside Gloo without a limit, and teardown can leave them behind.
"""
