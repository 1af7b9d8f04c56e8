"""What a group is made with, beside its members."""

from __future__ import annotations

from datetime import timedelta
from typing import NamedTuple

from hangless._options import Options, Settings
from hangless.group._takeover import Takeover

# About 146 years. A deadline this far off still fits in 64 bits.
_FOREVER_NS = 2**62


class GroupConfig(NamedTuple):
    """The configuration that a group starts with, and passes on to those split or shrunk from it."""

    timeout: timedelta
    """The one that the caller gave to torch. `settings.timeout` replaces it, if set."""
    options: Options
    """What the program has set."""
    settings: Settings
    """The options in force, with variables and defaults filled in."""
    takeover: Takeover | None
    """The stock backend that the group was asked to be, if any."""
    by_split: bool = False
    """See `Membership.by_split`."""


def nanoseconds(duration: timedelta) -> int:
    """A timeout as the engines take it. To torch, zero means no limit."""
    return min(int(duration.total_seconds() * 1e9), _FOREVER_NS) or _FOREVER_NS
