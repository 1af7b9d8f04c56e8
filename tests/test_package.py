"""Names that the package holds in strings, where no linter would see that their file has moved."""

import ast
import re
from importlib.metadata import distribution
from pathlib import Path
from pkgutil import resolve_name

import pytest

import hangless
from hangless.system._paths import _WAITING_PATHS, PACKAGE_ROOT

ROOT = Path(PACKAGE_ROOT)
FOLDERS = "|".join(path.name for path in ROOT.iterdir() if (path / "__init__.py").exists())
DOTTED_NAME = re.compile(rf"\bhangless\.(?:{FOLDERS})(?:\.\w+)*")


def strings_in(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_each_module_that_a_string_names_exists():
    strings = [string for path in ROOT.rglob("*.py") for string in strings_in(path)]
    names = {name for string in strings for name in DOTTED_NAME.findall(string)}
    assert "hangless.monitor._start" in names  # `hangless status` finds the monitors of any release by it.
    for name in names:
        resolve_name(name)


def test_each_file_that_a_string_names_is_beside_its_module():
    named = [
        path.with_name(string)
        for path in ROOT.rglob("*.py")
        for string in strings_in(path)
        if re.fullmatch(r"_\w+\.(py|html|css)", string)
    ]
    assert {path.name for path in named} >= {"_boot.py", "_page.html", "_page.css"}
    assert [path for path in named if not path.exists()] == []


def test_each_path_of_waiting_code_exists():
    assert [path for path in _WAITING_PATHS if not Path(path).exists()] == []


def test_the_entry_points_stay_and_load():
    entry_points = distribution("hangless").entry_points
    assert {entry.value for entry in entry_points} == {
        "hangless.c10d._autoload:register",
        "hangless.cli._app:main",
        "hangless.testing._plugin",
    }
    assert all(entry.load() for entry in entry_points)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("CollectiveError", "hangless"),
        ("Options", "hangless"),
        ("Verdict", "hangless.record._verdict"),
        ("Cause", "hangless.record._verdict"),
    ],
)
def test_pickles_name_the_same_modules_in_every_release(name, module):
    assert getattr(hangless, name).__module__ == module


def test_each_public_name_loads():
    assert [getattr(hangless, name).__name__ for name in hangless.__all__] == hangless.__all__
