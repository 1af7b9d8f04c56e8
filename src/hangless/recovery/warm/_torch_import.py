"""What a process under `hangless run` keeps from the moment at which it imported torch.

This runs inside `import torch`, so it imports nothing that torch has not.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

SERVER_VARIABLE = "_HANGLESS_PRELOADING"
"""Set in the fork server, and not in its ranks. `c10d/_autoload.py` has this name too."""


class TorchImport(NamedTuple):
    """The state of this process at the end of `import torch`."""

    environment: dict[str, str]
    modules: list[str]
    """In the order of `sys.modules`. Those before "torch" were imported, or begun, before it."""


noted: TorchImport | None = None
is_in_warm_rank = False
"""This process is a fork of the server, and has never imported torch itself."""
left_for_ranks: list[Callable[[], None]] = []
"""In the fork server, what each of its ranks must call in place of importing torch."""


def on_torch_import(report_to_launcher: Callable[[], None]) -> None:
    """Notes the state of this process and reports it as a rank. The fork server leaves that to its ranks."""
    global noted
    if SERVER_VARIABLE in os.environ:
        left_for_ranks.append(report_to_launcher)
        return
    # If torch does not load its extensions, we get here later, when the variables may have changed.
    if getattr(sys.modules["torch"].__spec__, "_initializing", False):
        noted = TorchImport(dict(os.environ), list(sys.modules))
    report_to_launcher()
