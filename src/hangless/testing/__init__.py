"""Multi-rank tests on warm processes: `RanksTestCase` for unittest, `@pytest.mark.ranks` for pytest.

`plant` makes a rank fail, there or in any script, to test the code that recovers.

To see how it works, read `_messages.py` first, then `_plugin.py` or `_case.py`. The process that the user
started is the *caller*. It never runs a test's body or fixtures; it has a pool of ranks run them, and reports
the result. Every pytest run imports this package, so importing it must not import torch.
"""

from typing import TYPE_CHECKING

__all__ = ["RanksTestCase", "plant"]

if TYPE_CHECKING:
    from hangless.testing._case import RanksTestCase
    from hangless.testing._plant import plant
else:

    def __getattr__(name: str) -> object:
        # On demand, because every pytest run imports this package for its plugin.
        if name == "RanksTestCase":
            from hangless.testing._case import RanksTestCase

            return RanksTestCase
        if name == "plant":
            from hangless.testing._plant import plant

            return plant
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
