"""Runs code once the program has imported a module of torch, for a patch that must not import it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _ImportListener:
    """An entry of `sys.meta_path` that finds one module in the usual way, and reports when it has run."""

    def __init__(self, module_name: str, on_import: Callable[[], None]) -> None:
        self._module_name = module_name
        self._on_import = on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._module_name else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader  # Each file has its own.
        run_module = loader.exec_module

        def run_and_report(module: ModuleType) -> None:
            run_module(module)
            self._on_import()

        loader.exec_module = run_and_report
        return spec


def when_imported(module_name: str, on_import: Callable[[], None]) -> None:
    """Calls `on_import` at the end of the module's import, or now if that is past."""
    if module_name in sys.modules:
        __import__(module_name)  # Waits for any other thread that is still running it.
        on_import()
    else:
        # It stays there: to remove it could make another thread's import skip the next finder.
        sys.meta_path.insert(0, _ImportListener(module_name, on_import))
