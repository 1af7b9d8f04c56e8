"""Finds the module for which FSDP2 is making a call, from the stack of the calling thread."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType

_PARAM_GROUP_FILE = "/fsdp/_fully_shard/_fsdp_param_group.py"


def fsdp_module(frames: Iterable[FrameType]) -> str:
    """As in "module layers.1"; empty if FSDP2 is not on the stack. `frames` are innermost first."""
    for frame in frames:
        # The file is checked first, since reading a frame's variables keeps them alive until it returns.
        if frame.f_code.co_filename.endswith(_PARAM_GROUP_FILE):
            param_group = frame.f_locals.get("self")
            if hasattr(param_group, "_module_fqn"):
                name = getattr(param_group, "_module_fqn", None)
                return f"module {name}" if name else "the root module"
    return ""
