"""The list of patches says exactly what hangless does to torch."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hangless.compat import _patches
from hangless.compat._recorder import HAS_HOOK
from hangless.system._paths import PACKAGE_ROOT

PATCHES = [value for value in vars(_patches).values() if isinstance(value, _patches.Patch)]
# In the order in which patched_torch.py goes through them.
MOMENTS = [
    _patches.AT_IMPORT,
    _patches.AT_FIRST_GROUP,
    _patches.WITH_NN,
    _patches.WITH_GPUS,
    _patches.WHEN_WATCHING,
    _patches.IN_LAUNCHER,
    _patches.IN_TEST_RANKS,
]


def output_of(program, tmp_path):
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name(program)],
        # With no GPU in sight, the first group leaves their patches to the moment after it.
        env=os.environ
        | {"HANGLESS_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_each_moment_makes_its_listed_patches_and_no_others(tmp_path):
    lines = output_of("patched_torch.py", tmp_path).splitlines()
    assert {patch.moment for patch in PATCHES} == set(MOMENTS)
    needs_all = torch.__version__.startswith("2.13.")
    for moment, line in zip(MOMENTS, lines, strict=True):
        listed = [patch for patch in PATCHES if patch.moment == moment]
        certain = [patch for patch in listed if needs_all or patch.versions == _patches.ALL_VERSIONS]
        if moment == _patches.WHEN_WATCHING:  # One of these is for the newer versions only.
            certain = [patch for patch in listed if HAS_HOOK or patch.versions == _patches.ALL_VERSIONS]
        found = set(json.loads(line))
        assert found <= {patch.target for patch in listed}, moment
        assert found >= {patch.target for patch in certain}, moment


@pytest.mark.integration
def test_no_module_of_torch_keeps_a_function_that_was_replaced(tmp_path):
    found = json.loads(output_of("unpatched_references.py", tmp_path))
    assert {"split_group", "_process_group_name", "capture_begin", "send"} <= set(found["replaced"])
    assert found["holders"] == []


def imports_in(tree):
    """For each import, the top package and the name that it binds."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package = getattr(node, "module", alias.name).partition(".")[0]
                yield package, (alias.asname or alias.name).partition(".")[0]


def names_assigned_into(tree):
    """The `a` of each `a.b.c = ...` and `setattr(a.b, ...)`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node).partition(".")[0]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            yield ast.unparse(node.args[0]).partition(".")[0]


def test_no_module_assigns_into_torch_by_itself():
    for path in Path(PACKAGE_ROOT).rglob("*.py"):
        tree = ast.parse(path.read_text())
        from_torch = {name for package, name in imports_in(tree) if package == "torch"}
        assert not from_torch.intersection(names_assigned_into(tree)), path


def test_the_list_imports_only_the_standard_library():
    tree = ast.parse(Path(_patches.__file__).read_text())
    assert {package for package, _ in imports_in(tree)} <= sys.stdlib_module_names


def table_of_patches():
    rows = [f"| {p.moment} | `{p.target}` | {p.versions} | {p.reason} |" for p in PATCHES]
    return "\n".join(["| When | What is patched | Versions of torch | Why |", "|---|---|---|---|", *rows])


def test_the_table_in_the_docs_is_made_from_the_list():
    page = Path(__file__).parents[2] / "docs/explanation/patches.md"
    table = table_of_patches()
    assert table in page.read_text().strip().split("\n\n"), f"{page} should have this table:\n{table}"
