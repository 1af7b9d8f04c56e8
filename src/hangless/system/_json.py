"""JSON for values that hold paths.

A path may have bytes that are not UTF-8, which Python keeps as lone surrogates. msgspec's encoder refuses
those, while the standard library's escapes them.
"""

from __future__ import annotations

import json
from typing import TypeVar

import msgspec

_T = TypeVar("_T")


def to_json(value: object) -> str:
    """One line of ASCII."""
    return json.dumps(msgspec.to_builtins(value))


def from_json(text: str | bytes, expected: type[_T]) -> _T:
    """Undoes `to_json`. Raises ValueError if the text is not of that type."""
    return msgspec.convert(json.loads(text), expected)
