"""The examples of write-tests.md, saved as a user's project and run by its own pytest and unittest."""

import re

import pytest
from doc_blocks import ROOT, covers, find, shell

PAGE = "docs/how-to/write-tests.md"
PYTEST_BLOCKS = ("def test_sum():", "def test_backend", "plant(")
CASE = "(RanksTestCase)"
SETTINGS = "hangless_preload"
REPORT = "rank 1 of 3 failed"

# The report says where the others are, so rank 1 fails only once they are there.
CONFTEST = """
import os
from pathlib import Path

import pytest
import torch.distributed as dist


@pytest.fixture
def others_first():
    from jobs import is_waiting, until

    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    folder, others = Path(os.environ["HANGLESS_DIR"]), pids[::2] if dist.get_rank() == 1 else []
    return lambda: until(lambda: all(is_waiting(pid, folder, "barrier") for pid in others))
"""
FAILING = """\
import pytest
import torch.distributed as dist


@pytest.mark.ranks(3)
def test_sum(others_first):
    others_first()
    {fails}
    {waits}
"""
PRELOADED = """
import sys

import pytest


@pytest.mark.ranks(2)
def test_preloaded(pytestconfig):
    modules = pytestconfig.getini("hangless_preload")
    assert modules and set(modules) <= set(sys.modules)
"""


def case_module(block):
    return "import torch\nimport torch.distributed as dist\n" + block.text


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """One run for all, since most of it is the import of torch."""
    folder, report = tmp_path_factory.mktemp("project"), find(PAGE, REPORT).text
    fails, waits = re.search(r"^> +(.*)", report, re.M)[1], re.search(r"still at .*: (.*)", report)[1]
    files = {
        "pyproject.toml": find(PAGE, SETTINGS).text,
        "conftest.py": CONFTEST,
        "test_page.py": "\n\n".join(find(PAGE, phrase).text for phrase in PYTEST_BLOCKS),
        "test_case.py": case_module(find(PAGE, CASE)),
        "test_a_fresh_rank.py": PRELOADED,
        "test_sum.py": FAILING.format(fails=fails, waits=waits),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    command = "python -m pytest -v --color=no --strict-config --basetemp=temp"
    result = shell(command, folder, COLUMNS="80", PYTHONPATH=str(ROOT / "tests"))
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stdout


def outcomes(output, file):
    return dict(re.findall(rf"^{file}::(\S+) ([A-Z]+)", output, re.M))


@covers(PAGE, *PYTEST_BLOCKS)
def test_the_marked_tests_pass_under_the_names_given(blocks, output):
    names = ["test_sum[2ranks]", "test_sum[4ranks]", "test_backend[gloo]", "test_backend[hangless]"]
    names.append("test_goes_on_without_rank_0")
    assert outcomes(output, "test_page.py") == dict.fromkeys(names, "PASSED"), output
    assert [block.language for block in blocks] == ["python"] * 3


@covers(PAGE, SETTINGS)
def test_the_named_modules_are_in_ranks_that_never_imported_them(block, output):
    assert block.language == "toml"
    assert outcomes(output, "test_a_fresh_rank.py") == {"test_preloaded": "PASSED"}, output


@covers(PAGE, REPORT)
def test_the_report_of_a_failure_is_as_shown(block, output):
    lines = iter(output.splitlines())
    # Pytest puts its explanation of the assertion between these lines.
    assert [line for line in block.text.splitlines() if line not in lines] == [], output


@covers(PAGE, CASE)
def test_the_case_passes_under_pytest_and_unittest(block, output, tmp_path):
    assert outcomes(output, "test_case.py") == {"Sums::test_sum": "PASSED"}, output
    (tmp_path / "test_case.py").write_text(case_module(block))
    result = shell("python -m unittest", tmp_path)
    assert result.returncode == 0 and "Ran 1 test" in result.stderr, result.stderr
