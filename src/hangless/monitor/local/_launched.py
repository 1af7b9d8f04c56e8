"""Ranks that `hangless run` has started, but that have not joined the job and so have no ledger.

The launcher's folder says which processes they are. So a rank that dies or is stuck before
`init_process_group` gets the same verdict as at any later time.
"""

from __future__ import annotations

from collections.abc import Collection

from hangless.monitor._protocol import JobInfo, Peer
from hangless.record._reader import LedgerReader
from hangless.record._run_folder import RunFolder
from hangless.record._snapshot import Departure


def awaited_peers(job: JobInfo, ledgers: Collection[LedgerReader]) -> list[Peer]:
    """The launched ranks that have none of these ledgers, but are members of a group in one of them."""
    folder = RunFolder.inherited()
    if folder is None or job.role:
        return []
    # A job of another size, as after a shrink, has its own numbers.
    same_size = (each for each in folder.launched() if each.world_size == job.world_size)
    launched = {each.rank: Peer(each.rank, each.pid, each.started) for each in same_size}
    for ledger in ledgers:
        peer = launched.pop(ledger.identity.rank, None)
        # Then the job's ranks are numbered in another way, or are children of the launched processes.
        if peer is None or peer.pid != ledger.identity.pid:
            return []
    if not launched:
        return []
    for ledger in ledgers:
        ledger.snapshot()  # It reads the notes, which introduce the groups.
    members = {member for ledger in ledgers for group in ledger.groups() for member in group.members}
    return [peer for rank, peer in launched.items() if rank in members]


def early_departure(pid: int) -> Departure | None:
    """How a launched rank ended, if that was by an exception before it had joined a job."""
    folder = RunFolder.inherited()
    return folder.state_of(pid).left if folder else None
