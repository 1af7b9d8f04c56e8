"""Imports the modules of a plan in the fork server, and finds those that must be left out.

Modules are imported optimistically. One that breaks a rule is left out, along with those that import it. It
has spoiled the process by then, so the launcher starts another server, which knows what to leave out.
"""

from __future__ import annotations

import importlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import NoReturn

from hangless.recovery.warm._imports import module_files
from hangless.recovery.warm._plan import ColdStartError, Plan
from hangless.recovery.warm._side_effects import SideEffects
from hangless.recovery.warm._variables import Importers, VariableWatch


class _Refused(BaseException):
    """Ends the import of a module that cannot be preloaded. An `except Exception` does not hide it."""


def _with_parents(module: str) -> Iterator[str]:
    """The packages that hold this module, outermost first, and then the module."""
    return itertools.accumulate(module.split("."), lambda parent, name: f"{parent}.{name}")


def _is_same_file(first: str, second: str) -> bool:
    return first == second or os.path.realpath(first) == os.path.realpath(second)


class Preloader(Loader):
    """Imports what a plan lists. Meanwhile it is first in `sys.meta_path`, to refuse all that it must not."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._requested = ""
        self._variables = VariableWatch(plan, self._importers, self._refuse)
        self._refusals: dict[str, str] = {}
        self.left_out = dict(plan.left_out)
        """The modules that cannot be preloaded, each with the first cause of that."""
        self.is_spoiled = False
        """Whether some of their code has run in this process."""

    @property
    def written_variables(self) -> dict[str, str | None]:
        return self._variables.written

    def run(self) -> None:
        """Imports the modules. Raises `ColdStartError` if no server could do without a harmful one."""
        plan = self._plan
        self._check_own_modules()
        side_effects = SideEffects()
        # Numpy's generator comes early, so that a module which seeds it does not also bring it in.
        first = [*plan.modules_before_torch, "torch", "numpy.random"]
        sys.meta_path.insert(0, self)
        with self._variables.watching():
            for module in (*first, *plan.files):
                if module in plan.files and not plan.is_users(module, plan.files[module]):
                    self._import(module, side_effects)
                if "torch" in self.left_out:
                    break
        sys.meta_path.remove(self)
        for importers, reason in self._variables.violations():
            self._leave_out(importers, f"{importers[0]} {reason}")
        if "torch" in self.left_out:
            raise ColdStartError(f"torch cannot be imported ahead of time, since {self.left_out['torch']}")

    def _check_own_modules(self) -> None:
        """The server has imported some modules for itself, before the script's folder was in its path."""
        for module, file in module_files().items():
            in_front = None if "." in module else PathFinder.find_spec(module, sys.path[:1])
            theirs = self._plan.files.get(module) or (in_front.origin if in_front else None)
            if theirs and not _is_same_file(theirs, file):
                raise ColdStartError(f"{theirs} takes the place of a module that the fork server needs")

    def _import(self, module: str, side_effects: SideEffects) -> None:
        """Imports a module and its packages one by one, so that each is blamed only for what it does."""
        for name in _with_parents(module):
            if name in self.left_out:
                return
            if name in sys.modules:
                continue
            self._requested = name
            try:
                importlib.import_module(name)
            except _Refused:
                pass
            except BaseException as error:
                self._leave_out([name], f"{name} raises {type(error).__name__}")
            self._requested = ""
            if reason := side_effects.find_new():
                self._leave_out([name], f"{name} {reason}")
            if name not in sys.modules:
                return

    def _importers(self) -> Importers:
        names = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code.co_name == "<module>" and (spec := frame.f_globals.get("__spec__")):
                names.append(spec.name)
            frame = frame.f_back
        if self._requested and self._requested not in names:  # A native module has no frame.
            names.append(self._requested)
        return tuple(names)

    def _leave_out(self, modules: Sequence[str], reason: str) -> None:
        self.is_spoiled = True
        for module in modules:
            self.left_out.setdefault(module, reason)

    def _refuse(self, reason: str) -> None:
        """Ends the import of the module that is running."""
        if importers := self._importers():
            self._leave_out(importers, f"{importers[0]} {reason}")
            raise _Refused

    def _reason_to_refuse(self, module: str, spec: ModuleSpec | None) -> str | None:
        for name in _with_parents(module):
            if name in self.left_out:
                return self.left_out[name]
        ours = spec.origin if spec and spec.has_location else None
        theirs = self._plan.files.get(module)
        if (file := theirs or ours) and self._plan.is_users(module, file):
            return f"{module} is the script's own code"
        if theirs and (spec is None or (ours and not _is_same_file(ours, theirs))):
            return f"the script finds {module} in a place of its own"
        return None

    def find_spec(
        self, module: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Finds a module as the other finders do. One that must not be imported gets us as its loader.

        The refusal waits until it is loaded, since packages often only ask whether another is installed.
        """
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(module, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if reason := self._reason_to_refuse(module, spec):
            self._refusals[module] = reason
            spec = spec or ModuleSpec(module, None)
            spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> NoReturn:
        reason = self._refusals[spec.name]
        importers = self._importers()
        if importers != (spec.name,):  # If only we have asked for it, no import is cut short.
            self._leave_out(importers, reason)
        raise _Refused

    def exec_module(self, module: ModuleType) -> NoReturn:
        raise _Refused  # Never reached, but importlib takes a loader without it for one of an older kind.
