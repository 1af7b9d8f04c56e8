"""Multi-rank tests on warm processes: `RanksTestCase` for unittest, `@pytest.mark.ranks` for pytest."""

from hangless.testing._case import RanksTestCase

__all__ = ["RanksTestCase"]
