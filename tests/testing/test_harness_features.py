"""The marker and the base class together with the features of pytest and unittest."""

from __future__ import annotations

import signal
import time
from pathlib import Path

import coverage
import psutil
import pytest
from harness_runs import TIMEOUT, Run, all_gone, run, run_pytest, start


@pytest.fixture(scope="module")
def features(tmp_path_factory: pytest.TempPathFactory) -> Run:
    args = [
        "features.py",
        "later.py",
        "classic.py",
        "-k",
        "not deselected",
        "--cov=.",
        "--junitxml=junit.xml",
    ]
    return run_pytest(tmp_path_factory.mktemp("features"), *args)


def test_fixtures_keep_their_scope_in_each_rank(tmp_path: Path) -> None:
    result = run_pytest(tmp_path, "features.py", "later.py", "-s", "-k", "fixtures or other_pool or later")
    assert result.exit_code == 0, result.output
    for rank in "01":
        notes = [note[:-2] for note in result.notes() if note.endswith(rank)]
        assert notes == ["module starts", "a", "b", "module ends", "later", "session ends"]
        assert f"[rank {rank}] word b" in result.output


def test_totals(features: Run) -> None:
    assert "3 failed, 6 passed, 3 skipped, 1 deselected, 1 xfailed, 1 warning, 8 errors" in features.output
    assert "UserWarning: seen in a rank" in features.output
    assert "assert 2 == 3" in features.phase("test_subtests").text
    assert 'tests="21"' in (features.folder / "junit.xml").read_text()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("none", "the number of ranks is missing"),
        ("zero", "must be a positive integer, not 0"),
        ("list", "must be a positive integer, not [2, 4]"),
        ("two", "takes one number of ranks"),
        ("typo", "there is no argument 'timout'"),
        ("timeout", "timeout must be a positive number of seconds, not '1'"),
        ("backend", "backend must be a name"),
        ("unknown", "glue"),
    ],
)
def test_bad_marker_arguments(features: Run, case: str, message: str) -> None:
    assert message in features.phase(f"test_bad_marker[{case}]", "setup").text.lower()


def test_coverage_includes_the_ranks(features: Run) -> None:
    source = features.folder / "features.py"
    line = next(n for n, text in enumerate(source.read_text().splitlines(), 1) if "Only ranks" in text)
    data = coverage.CoverageData(str(features.folder / ".coverage"))
    data.read()
    assert line in data.lines(str(source))


def test_base_class_under_pytest(features: Run) -> None:
    assert "rank 1 of 2 failed: AssertionError: 1 != 0" in features.phase("test_1_fails").text
    assert "size 2\n" in features.phase("test_2_passes").sections.values()
    assert features.phase("test_3_skips").outcome == "skipped"
    assert features.phase("test_4_expected").outcome == "xskipped"
    assert "inner" in features.phase("test_5_subtest").text


def test_base_class_under_unittest(tmp_path: Path) -> None:
    output = run(tmp_path, "classic.py").output
    assert "FAILED (failures=1, errors=1, skipped=1, expected failures=1)" in output
    assert "rank 1 of 2 failed: AssertionError: 1 != 0" in output
    assert "rank 0: still at classic.py:25" in output
    assert "[rank 1] size 2" in output
    assert "KeyError: 'inner'" in output


def test_xdist_and_exit_first(tmp_path: Path) -> None:
    result = run_pytest(tmp_path, "failing.py", "-n", "1", "-x", "-k", "assertion or last")
    assert "E       assert [1] != [1]" in result.phase("test_assertion").text
    assert "rank 1 of 3 failed" in result.output
    assert "stopping after 1 failures" in result.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
def test_ending_pytest_leaves_no_process(tmp_path: Path, number: int) -> None:
    # A shell's background job starts with SIGINT ignored.
    script = "import pytest, signal; signal.signal(2, signal.default_int_handler); pytest.console_main()"
    with start(tmp_path, "-c", script, "features.py::test_deselected", "--basetemp=temp") as process:
        try:
            deadline = time.monotonic() + TIMEOUT
            while not (tmp_path / "notes").exists():
                assert time.monotonic() < deadline
                assert process.poll() is None
                time.sleep(0.01)
            family = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            process.communicate(timeout=20)
        finally:
            process.kill()
    assert len(family) == 3
    assert all_gone(family)
