"""The modules that the fork server imports, so that its ranks need not."""

from __future__ import annotations

_modules = dict.fromkeys(["torch", "torch.distributed"])  # An ordered set.


def preload(*module_names: str) -> None:
    """Have the server import these modules before it forks the next rank. This starts nothing.

    Importing them must neither start a thread nor initialise CUDA.
    """
    _modules.update(dict.fromkeys(module_names))


def preloaded() -> list[str]:
    """The modules that the server must have imported before its next fork, in order."""
    return list(_modules)
