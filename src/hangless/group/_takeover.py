"""The stock backend that a group was asked to be."""

from __future__ import annotations

from typing import NamedTuple


class Takeover(NamedTuple):
    backend: str
    """As the program gave it."""
    by_device: dict[str, str]

    @property
    def name(self) -> str:
        return "nccl" if self.by_device.get("cuda") == "nccl" else "gloo"
