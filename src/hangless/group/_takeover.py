"""The stock backend that a group was asked to be."""

from __future__ import annotations

from typing import NamedTuple


class Takeover(NamedTuple):
    """The stock backend whose place a group takes under `HANGLESS_TAKEOVER`."""

    backend: str
    """As the program gave it."""
    by_device: dict[str, str]
    """The backend for each type of device, as in `{"cpu": "gloo", "cuda": "nccl"}`."""

    @property
    def name(self) -> str:
        """The name that the group answers to."""
        return "nccl" if self.by_device.get("cuda") == "nccl" else "gloo"
