"""The tutorial, followed step by step. Its output, and the README's, must match to the line number."""

import re

import pytest
from command_line import invoke
from doc_blocks import ANY_PORT, covers, find, prose_of, shell
from jobs import monitors_of, until

PAGE = "docs/tutorial.md"
SCRIPT = "import torch"
RUN = "hangless run"
VERDICT = "hangless: rank"


def run(script, folder):
    """Saves the script and runs the tutorial's command on it."""
    (folder / "train.py").write_text(script)
    result = shell(find(PAGE, RUN).text, folder, OMP_NUM_THREADS="1", **ANY_PORT)
    until(lambda: not monitors_of(folder))
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def last_words(folder):
    """The verdict with which the broken script ends. One run serves all tests."""
    result = run(find(PAGE, SCRIPT).text, folder)
    assert result.returncode == 1, result.stderr
    return result.stderr[result.stderr.rindex(VERDICT) :]


def without_report_path(verdict):
    return re.sub(r"(?<=Report: )/.*(?=/report.json)", "", verdict)


@covers(PAGE, SCRIPT, RUN, VERDICT)
def test_the_broken_script_ends_with_the_verdict_shown(blocks, last_words):
    assert without_report_path(blocks[-1].text) == without_report_path(last_words)


@covers(PAGE, SCRIPT)
def test_the_line_numbers_in_the_text_are_those_of_the_script(block):
    barrier, condition = re.findall(r"\bline\s(\d+)", prose_of(PAGE))
    lines = block.text.splitlines()
    assert "dist.barrier()" in lines[int(barrier) - 1]
    assert "and dist.get_rank() == 0" in lines[int(condition) - 1]


@covers("README.md", "hangless run --nproc", VERDICT)
def test_the_readme_shows_the_same_command_and_verdict(blocks, last_words):
    command, verdict = blocks
    assert command.text == find(PAGE, RUN).text
    assert verdict.text.rstrip() == last_words.partition("Report:")[0].rstrip()


def without_what_varies(explanation):
    """Leaves out the job's name, the pid and host, how long a call has waited, and the alignment."""
    explanation = re.sub(r"(?<=Job )\S+| \(pid .*?\)|(?<=pending) \(.*?\)", "", explanation)
    return re.sub(r" +", " ", explanation)


@covers(PAGE, "hangless explain\n", "In full")
def test_explain_finds_the_report_and_shows_each_rank(blocks, folder, last_words):
    command, sample = blocks
    program, *words = command.text.split()
    assert program == "hangless"
    result = invoke(*words, HANGLESS_DIR=str(folder / "jobs"))
    assert result.exit_code == 1, result.output
    verdict, heading, details = result.stdout.partition("In full")
    assert verdict.startswith(last_words.removeprefix("hangless: ").partition("Report:")[0].rstrip())
    assert without_what_varies(heading + details).startswith(without_what_varies(sample.text))


def patched(script, diff):
    """Applies a diff whose hunks are separated by a bare `@@`."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        after = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert script.count(before) == 1, before
        script = script.replace(before, after)
    return script


@covers(PAGE, SCRIPT, "@@", "finished: the weight is 1")
def test_the_fixed_script_finishes(blocks, tmp_path):
    script, fix, output = blocks
    result = run(patched(script.text, fix.text), tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout == output.text
    assert (tmp_path / "checkpoint.pt").is_file()
