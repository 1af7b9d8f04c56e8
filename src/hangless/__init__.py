"""A torch.distributed backend whose collectives never hang.

The names in `__all__`, and those of `hangless.testing`, are the public interface. Every other
module is private. Every `import torch` and every monitor loads this module, so it imports each public name
only when that is first used.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hangless._options import Options
    from hangless.c10d._api import abort, get_options, grace
    from hangless.c10d._shrink import shrink
    from hangless.c10d._split import split_group
    from hangless.c10d._steps import steps
    from hangless.rank._errors import CollectiveError
    from hangless.record._verdict import Cause, Verdict

__all__ = [
    "Cause",
    "CollectiveError",
    "Options",
    "Verdict",
    "abort",
    "get_options",
    "grace",
    "shrink",
    "split_group",
    "steps",
]

_DEFINING_MODULES = {
    "Cause": "record._verdict",
    "CollectiveError": "rank._errors",
    "Options": "_options",
    "Verdict": "record._verdict",
    "abort": "c10d._api",
    "get_options": "c10d._api",
    "grace": "c10d._api",
    "shrink": "c10d._shrink",
    "split_group": "c10d._split",
    "steps": "c10d._steps",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hangless' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"hangless.{_DEFINING_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


# Torch usually registers the backend itself. This is for programs that turn off its loading of extensions.
if "torch.distributed" in sys.modules:
    import_module("hangless.c10d._autoload").register()
