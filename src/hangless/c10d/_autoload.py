"""Runs inside every `import torch`, so it imports nothing heavy and never raises."""

from __future__ import annotations

import warnings
from collections.abc import KeysView
from typing import Any

NAME = "hangless"


class _UnlistedPlugins(dict[str, Any]):
    """Torch's table of third-party backends, answering `keys()` as if we were not in it.

    Up to 2.13, a "cpu:gloo" group gets no default backend when that answer is not empty.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != NAME.upper()}.keys()


def _create(backend_options: Any, pg_options: Any) -> Any:
    from hangless.c10d._create import create_process_group

    return create_process_group(backend_options, pg_options)


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME.upper() not in dist.Backend._plugins:
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
            dist.Backend._plugins = _UnlistedPlugins(dist.Backend._plugins)
    except Exception as error:
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # A filter that makes it an error would break the import.
            warnings.warn(f"hangless could not register its backend: {error!r}", stacklevel=1)
