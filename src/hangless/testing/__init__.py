"""Multi-rank tests on warm processes: `RanksTestCase` for unittest, `@pytest.mark.ranks` for pytest."""

from typing import TYPE_CHECKING

__all__ = ["RanksTestCase"]

if TYPE_CHECKING:
    from hangless.testing._case import RanksTestCase
else:

    def __getattr__(name: str) -> object:
        # On demand, because every pytest run imports this package for its plugin.
        if name == "RanksTestCase":
            from hangless.testing._case import RanksTestCase

            return RanksTestCase
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
