"""Sizes in bytes, as people write them."""

from __future__ import annotations

import re

_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
_SIZE = re.compile(r"([0-9]{1,15})\s*(?:([KMG])(?:iB)?|B)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a size; write it like 8, 4KiB, 16MiB or 1GiB")
    number, prefix = found.groups()
    unit = f"{prefix.upper()}iB" if prefix else "B"
    return int(number) * _UNITS[unit]


def format_size(size: int) -> str:
    return next(f"{size // scale} {unit}" for unit, scale in _UNITS.items() if size % scale == 0)
