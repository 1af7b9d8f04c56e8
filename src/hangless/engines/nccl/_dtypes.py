"""Leaves in the ledger what the monitors need to notice that ranks passed different dtypes to a CUDA copy.

- The record of each finished collective gets a digest of the dtypes of all copies so far. It shows the
  monitors that there is a difference, and makes them read the ranks' past calls.
- Those may be overwritten by then. But a conflict mostly begins with the first call from a line, so the
  records of such calls are kept for longer.
"""

from __future__ import annotations

from collections import deque

from hangless import _native
from hangless.engines.nccl._call import StreamCall
from hangless.record._agreement import COPIES

# Each takes up a record of the ledger, in every group of a healthy job too.
_MAX_KEPT_CALLS = 16
_DIGEST_MASK = 2**63 - 1


class DtypeHistory:
    """The dtypes of one group's finished collectives. The job lock guards it."""

    def __init__(self) -> None:
        self.digest = 0
        """For the record of the last collective that was added, which has it as its `offered`."""
        self._seen: set[tuple[int, int, int]] = set()
        self._kept: deque[_native.Entry] = deque()

    def add(self, call: StreamCall) -> None:
        """Takes the group's next collective, just before its record is finished. Only copies count."""
        for info in (*(call.earlier or ()), call.info):
            if info.metadata.kind in COPIES:
                self.digest = hash((self.digest, info.metadata.dtype)) & _DIGEST_MASK
        if call.kind in COPIES:
            use = call.kind, call.site, call.metadata.dtype
            if use not in self._seen:
                self._seen.add(use)
                self._keep(call.entry)

    def _keep(self, entry: _native.Entry) -> None:
        if entry.hold():
            self._kept.append(entry)
            if len(self._kept) > _MAX_KEPT_CALLS:
                self._kept.popleft().release()

    def close(self) -> None:
        while self._kept:
            self._kept.pop().release()
