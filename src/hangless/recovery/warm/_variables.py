"""Watches which variables the modules use while the fork server imports them."""

from __future__ import annotations

import contextlib
import gc
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hangless.recovery.warm._plan import Plan, differences, is_per_process
from hangless.recovery.warm._torch_import import SERVER_VARIABLE

Importers = tuple[str, ...]
"""The modules that are being imported at some moment, innermost first."""


def set_environment(wanted: Mapping[str, str]) -> None:
    """Makes `os.environ` equal to `wanted`. What native libraries have set by themselves stays."""
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})


class _ListedName(str):
    """A name that a loop over `os.environ` has been given.

    Packages such as tqdm go through all variables to find their own. That counts as a use only of the
    variables whose names they keep, and of those that are named after the package.
    """


class VariableWatch:
    """Finds the modules whose import depends on a variable that a rank may have another value for."""

    def __init__(self, plan: Plan, importers: Callable[[], Importers], refuse: Callable[[str], None]) -> None:
        """`refuse` is called with the reason, and raises, when a module reads a variable of one process."""
        self._plan = plan
        self._importers = importers
        self._refuse = refuse
        self._before_torch = set(plan.modules_before_torch)
        self._used: set[tuple[str, Importers]] = set()
        self._read: set[tuple[str, Importers]] = set()
        self._listed: list[tuple[weakref.ref[_ListedName], Importers]] = []
        self.written: dict[str, str | None] = {}
        """What the modules have set, with None for what they have removed."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Within this block, the uses of `os.environ`, `os.environb` and `os.getenv` are noted."""
        watch = self
        plain: Any = type(os.environ)

        class Watched(plain):  # type: ignore[misc]
            def __getitem__(self, name: Any) -> Any:
                if not isinstance(name, _ListedName):
                    watch._on_read(os.fsdecode(name))
                return super().__getitem__(name)

            def __setitem__(self, name: Any, value: Any) -> None:
                super().__setitem__(name, value)
                watch._on_write(os.fsdecode(name), os.fsdecode(value))

            def __delitem__(self, name: Any) -> None:
                super().__delitem__(name)
                watch._on_write(os.fsdecode(name), None)

            def __iter__(self) -> Iterator[Any]:
                return watch._on_listing(super().__iter__())

            def setdefault(self, name: Any, value: Any) -> Any:
                # A write even if it is set: the first attempt's value may have come from this call.
                with contextlib.suppress(KeyError):
                    value = super().__getitem__(name)
                self[name] = value
                return value

        # The objects stay the same, for the modules that hold them already.
        os.environ.__class__ = os.environb.__class__ = Watched
        try:
            yield
        finally:
            os.environ.__class__ = os.environb.__class__ = plain

    def _on_read(self, name: str) -> None:
        if name == SERVER_VARIABLE:
            return
        if is_per_process(name):
            self._refuse(f"reads {name}")
        self._read.add((name, self._importers()))

    def _on_write(self, name: str, value: str | None) -> None:
        if is_per_process(name):
            self._refuse(f"sets {name}")
        self.written[str(name)] = value
        self._used.add((str(name), self._importers()))

    def _on_listing(self, names: Iterator[Any]) -> Iterator[Any]:
        importers = self._importers()
        own_prefix = f"{importers[0].partition('.')[0].upper()}_" if importers else None
        for environment in (self._plan.environment_at_torch, *self._plan.later_environments):
            own = [name for name in environment if own_prefix and name.startswith(own_prefix)]
            self._used.update((name, importers) for name in own)
        # Ours comes first, since a loop leaves its last name behind in its variable.
        for name in sorted(names, key=lambda name: os.fsdecode(name) != SERVER_VARIABLE):
            if isinstance(name, str):
                name = _ListedName(name)
                self._listed.append((weakref.ref(name), importers))
            yield name

    def violations(self) -> Iterator[tuple[Importers, str]]:
        """The imports that may have seen other values in the first attempt, each with the reason."""
        plan = self._plan
        gc.collect()
        kept = {(str(ref()), importers) for ref, importers in self._listed if ref() is not None}
        set_early = set(differences(plan.environment_at_start, plan.environment_at_torch))
        set_late = {name for later in plan.later_environments for name in differences(later, os.environ)}
        for name, importers in sorted(self._read | self._used | kept):
            if not importers:
                continue
            if name == SERVER_VARIABLE:  # It stands for `RANK` and the like, which the server lacks.
                yield importers, "keeps a copy of the environment"
                continue
            # Only for the modules that torch itself imports do we know the values that they saw.
            if importers[0] in self._before_torch:
                is_in_doubt = name in set_early and (name, importers) in self._read
            else:
                is_in_doubt = name in set_late and importers[0] not in plan.modules_at_torch
            if is_in_doubt:
                yield importers, f"uses {name}, which the script changes"
