"""The keeper: it holds one host's snapshots, and agrees on them with the keepers of the other hosts.

Read `_keeper.py` first, which serves the ranks, and then `_rounds.py`. Each attempt gets a new `Keeper`.
`Slots` and `DiskWriter` last from one attempt to the next.

- A slot is marked empty before anyone may write to it, and is marked with its snapshot only afterwards.
- The slot of the committed snapshot is not written to, on any host, until a newer one is committed.
- A thread that uses the job's store may block for good, and is then left behind. It changes no slot once its
  keeper is closed.
- The keeper never looks into a snapshot. To the mirror and the disk, that is only bytes.

Locks are taken in this order: a keeper's state, then `Slots`.
"""
