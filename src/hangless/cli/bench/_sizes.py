"""Parses and formats sizes in bytes, such as 4 KiB."""

from __future__ import annotations

import re

_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
_SIZE = re.compile(r"([0-9]{1,15})\s*(?:([KMG])(?:iB)?|B)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Return the bytes in a size such as "8", "4k" or "16 MiB". Raise ValueError for anything else."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a size; write it like 8, 4KiB, 16MiB or 1GiB")
    number, prefix = found.groups()
    unit = f"{prefix.upper()}iB" if prefix else "B"
    return int(number) * _UNITS[unit]


def format_size(size: int) -> str:
    """Format a size in the largest unit that divides it."""
    return next(f"{size // scale} {unit}" for unit, scale in _UNITS.items() if size % scale == 0)
