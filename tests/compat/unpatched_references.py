"""A program that makes every patch, and prints where torch still holds a function that was replaced.

It first imports each module of torch that imports a target by name, since the earlier that is, the worse.
"""

import importlib
import json
import re
import sys
from pathlib import Path
from types import FunctionType

import patched_torch
import torch

from hangless.compat import _patches

PATCHES = [value for value in vars(_patches).values() if isinstance(value, _patches.Patch)]
IMPORTED_NAMES = re.compile(r"^\s*from [\w.]+ import (\([^)]*\)|.*)", re.MULTILINE)


def modules_that_import(names):
    root = Path(torch.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        source = "" if parts[1] == "testing" else path.read_text(errors="replace")
        if any(name in source for name in names):
            imported = re.findall(r"\w+", " ".join(IMPORTED_NAMES.findall(source)))
            if names.intersection(imported):
                yield ".".join(parts).removesuffix(".__init__")


def values_in(value):
    """The value, and what it has bound if it is a class, a function or a table."""
    yield value
    kind = type(value)
    if issubclass(kind, type):
        yield from (
            member.__func__ if type(member) is staticmethod else member for member in vars(value).values()
        )
    elif kind is FunctionType:
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    elif kind is dict:
        yield from (*value, *value.values())
    elif kind in (list, tuple, set, frozenset):
        yield from value


def holders_of(originals):
    addresses = {id(original) for original in originals}
    for module_name, module in list(sys.modules.items()):
        # The extension module defines some of the originals, and torch's Python looks none up there.
        if module_name.partition(".")[0] == "torch" and not module_name.startswith("torch._C"):
            for name, value in list(vars(module).items()):
                if any(id(held) in addresses for held in values_in(value)):
                    yield f"{module_name}.{name}"


def replaced_functions():
    for patch in PATCHES:
        if patch is not _patches.ALL_GATHER_OUT and patch.module in sys.modules:
            function = patch.current()
            while patched_torch.is_ours(function) and hasattr(function, "__wrapped__"):
                function = function.__wrapped__
                yield function


if __name__ == "__main__":
    for importer in modules_that_import({patch.target for patch in PATCHES}):
        importlib.import_module(importer)
    for reach_moment in patched_torch.MOMENTS:
        reach_moment()
    originals = list(replaced_functions())
    names = sorted({original.__name__ for original in originals})
    print(json.dumps({"replaced": names, "holders": sorted(holders_of(originals))}))
