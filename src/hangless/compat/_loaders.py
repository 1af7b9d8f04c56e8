"""Loading a state into torchdata's `StatefulDataLoader`, whose iterator is made lazily and privately."""

from __future__ import annotations

import sys
from typing import Any


def load_state(target: Any, state: Any) -> None:
    """Calls `load_state_dict`. A loader's iterator is made now, and any older one is moved to its place."""
    torchdata = sys.modules.get("torchdata.stateful_dataloader")
    if torchdata is None or not isinstance(target, torchdata.StatefulDataLoader):
        target.load_state_dict(state)
        return
    old = getattr(target, "_iterator", None)
    target.load_state_dict(state)
    # This makes the iterator that the next `iter` returns. Making one draws from torch's generator, which
    # must happen before that is restored.
    target.state_dict()
    if old is not None:
        # The program may hold the old one, from `batches = iter(loader)` before the loop. It would begin at
        # the first batch again. So the two trade contents, and the new object ends the old one's workers.
        new = target._iterator
        old.__dict__, new.__dict__ = new.__dict__, old.__dict__
        target._iterator = old
