"""What pytest reports when ranks fail, hang or crash."""

from __future__ import annotations

import pytest
from harness_runs import BACKENDS, Run, run_pytest


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module")
def run(backend: str, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return run_pytest(tmp_path_factory.mktemp("failing"), "failing.py", backend=backend)


def test_the_failed_ranks_assertion_comes_first(run: Run) -> None:
    call = run.phase("test_assertion")
    own, _, rank_summary = call.text.partition("rank 1 of 3 failed")
    assert "E       assert [1] != [1]" in own
    assert rank_summary.splitlines()[1:] == [
        "ranks 0, 2: still at failing.py:35 in test_assertion: dist.barrier()",
        "rank 1: AssertionError: assert [1] != [1]",
    ]
    assert call.seconds < 5
    assert call.sections["Captured stdout and stderr of rank 2, call"] == "hello from 2\n"
    assert "logged" in call.sections["Captured log of rank 1, call"]
    assert "resource freed 1" in run.notes()


def test_a_hang_shows_every_stack(run: Run, backend: str) -> None:
    text = run.phase("test_hang").text
    assert text.startswith("timed out after 1 s")
    before, _, stack = text.partition("Stack of rank 1:")
    assert "time.sleep(100 * " in stack
    assert "pluggy" not in stack
    assert ("rank 1" in before) == (backend == "hangless"), "only hangless gives a verdict"


def test_frozen_ranks_show_their_lines(run: Run) -> None:
    text = run.phase("test_frozen").text
    assert "line 48 in test_frozen" in text
    assert "line 49 in test_frozen" in text


def test_a_crash_comes_first_although_the_peer_raises(run: Run) -> None:
    text = run.phase("test_crash").text
    assert text.startswith("rank 1 of 2 was killed by SIGSEGV")
    assert "line 54 in test_crash" in text


def test_fixture_errors_keep_their_phase(run: Run) -> None:
    assert "rank 0 of 2 failed" in run.phase("test_setup_error", "setup").text
    assert run.phase("test_teardown_error").outcome == "passed"
    assert "no teardown" in run.phase("test_teardown_error", "teardown").text


def test_skips_and_expected_failures(run: Run) -> None:
    assert "not here" in run.phase("test_one_rank_skips").text
    assert run.phase("test_one_rank_skips").outcome == "skipped"
    assert run.phase("test_expected").outcome == "xskipped"
    assert run.phase("test_other_than_expected").outcome == "failed"
    assert "XPASS(strict)" in run.phase("test_unexpected_pass").text


def test_a_wait_for_ranks_that_have_finished_fails_at_once(run: Run, backend: str) -> None:
    if backend != "hangless":
        pytest.skip("only hangless knows who waits for whom")
    text = run.phase("test_lone_barrier").text
    assert "finished the test while others waited for" in text
    assert "in barrier" in text and "in test_lone_barrier" in text
    assert "rank 0 of 3 failed" in text and "ranks 1-2: finished" in text


def test_nothing_else_goes_wrong(run: Run, backend: str) -> None:
    assert run.phase("test_last").outcome == "passed"
    failed, skipped = (7, 1) if backend == "hangless" else (6, 2)
    assert f"{failed} failed, 2 passed, {skipped} skipped, 1 xfailed, 2 errors" in run.output
