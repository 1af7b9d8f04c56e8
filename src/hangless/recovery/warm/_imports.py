"""What a rank of the first attempt has imported, and with which variables."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import ModuleType

from msgspec import Struct

from hangless.recovery.warm import _torch_import
from hangless.system._json import to_json


class Description(Struct, frozen=True):
    """What the fork server needs to know in order to import as one rank did."""

    command: list[str]
    """Its command line, with the interpreter first."""
    files: dict[str, str]
    """The file of each module that has one, in the order in which their imports ended."""
    environment_at_start: dict[str, str]
    environment_at_torch: dict[str, str] | None
    """As it was at `import torch`. None if that is not known."""
    modules_at_torch: list[str]
    environment_now: dict[str, str]


def module_files() -> dict[str, str]:
    """The file of each imported module that has one. This runs no code of a lazy module."""
    files = {}
    for name, module in sys.modules.copy().items():
        kind = type(module)
        # A module of `importlib.util.LazyLoader` has that class until it is first used, and so has not run.
        if not issubclass(kind, ModuleType) or kind.__module__ == "importlib.util":
            continue
        attributes = object.__getattribute__(module, "__dict__")
        file = attributes.get("__file__")
        if type(file) is str and attributes.get("__name__") == name and name != "__main__":
            files[name] = file
    return files


def _environment_at_start() -> dict[str, str]:
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return {}  # No rank's variables will match these, so all start cold.
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def describe_imports() -> str:
    """This rank's `Description`, as one line of ASCII, for `WarmStarter.prepare`."""
    if _torch_import.is_in_warm_rank:  # The server is prepared already, and a restart is waiting for this.
        return ""
    at_torch = _torch_import.noted
    description = Description(
        command=sys.orig_argv,
        files=module_files(),
        environment_at_start=_environment_at_start(),
        environment_at_torch=at_torch.environment if at_torch else None,
        modules_at_torch=at_torch.modules if at_torch else [],
        environment_now=dict(os.environ),
    )
    return to_json(description)
