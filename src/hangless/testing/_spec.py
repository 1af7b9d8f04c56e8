"""What a test asks for: how many ranks, on which backend, for how long."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

DEFAULT_BACKEND = "hangless"
DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True)
class Spec:
    """The checked arguments of the `ranks` marker, or the attributes of a `RanksTestCase`."""

    world_size: int
    backend: str = DEFAULT_BACKEND
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if not _has_type(self.world_size, int) or self.world_size < 1:
            raise ValueError(f"the number of ranks must be a positive integer, not {self.world_size!r}")
        if not _has_type(self.backend, str) or not self.backend:
            raise ValueError(f"backend must be a name such as 'hangless' or 'gloo', not {self.backend!r}")
        if not _has_type(self.timeout, int, float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}")

    @classmethod
    def from_test_case(cls, case: Any) -> Spec:
        return cls(case.world_size, case.backend, case.timeout)


def _has_type(value: object, *types: type) -> bool:
    """Like `isinstance`, except that True and False are not numbers."""
    return isinstance(value, types) and not isinstance(value, bool)
