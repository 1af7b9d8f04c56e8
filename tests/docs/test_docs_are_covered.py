"""No block goes untested. To cover a new one, write a test with `@covers(page, phrase)`."""

import importlib
import inspect
from pathlib import Path

import pytest
from doc_blocks import PAGES, ROOT, blocks_of, covers, find, parse

# The blocks that need Lightning or transformers are run by `make trainers`, and Slurm's by `make test-slurm`.
TEST_FILES = [
    *Path(__file__).parent.glob("test_*.py"),
    ROOT / "tests/trainers/test_restarts.py",
    *ROOT.glob("tests/slurm/test_*.py"),
]


def test_every_block_has_a_test(monkeypatch):
    covered = set()
    monkeypatch.syspath_prepend(ROOT / "tests/netns")
    for path in TEST_FILES:
        monkeypatch.syspath_prepend(path.parent)
        for name, test in vars(importlib.import_module(path.stem)).items():
            if name.startswith("test_") and hasattr(test, "covered"):
                assert {"block", "blocks"} & set(inspect.signature(test).parameters), f"{name} reads no block"
                covered |= {find(page, phrase) for page, phrase in test.covered}
    assert covered
    assert [str(block) for page in PAGES for block in blocks_of(page) if block not in covered] == []


def test_every_kind_of_fence_is_seen():
    lines = ["```a``` is inline", "~~~sh", "one", "~~~", "- item", "  ```python", "  two", "  ```"]
    lines += ["> ```", "> three", "> ```", "````", "```", "````"]
    found = [(block.line, block.language, block.text) for block in parse("page", "\n".join(lines))]
    assert found == [(2, "sh", "one\n"), (6, "python", "two\n"), (9, "", "three\n"), (12, "", "```\n")]
    with pytest.raises(AssertionError, match="page:2 is never closed"):
        parse("page", "text\n```\ncode")


@covers("docs/explanation/architecture.md", "◀── shared memory ──▶")
def test_the_diagram_is_no_code_and_names_real_modules(block):
    assert block.language == ""
    modules = {path.stem.strip("_") for path in (ROOT / "src/hangless").rglob("*")}
    for part in ("c10d", "group", "engine", "watchdog", "monitor", "observer", "diagnosis", "report"):
        assert part in block.text and {part, f"{part}s"} & modules
