"""Runs the tests of calls on one host again between hosts, with one job for each file of them."""

import importlib
import inspect
import warnings

import pytest
import torch.distributed as dist
from c10d import test_split
from c10d.calls import (
    test_groups_and_threads,
    test_object_calls,
    test_sends_and_receives,
    test_sparse_all_reduce,
    test_tensor_kinds,
    test_work_handles,
)

LEFT_OUT = {
    "test_calls_progress_while_the_gil_is_held",  # Between hosts, Python moves them.
    "test_methods_after_a_failure",  # It would fail the group for the tests that follow.
}


def _marks(module, test, name):
    marks = getattr(module, "pytestmark", [])
    marks = [*getattr(test, "pytestmark", []), *(marks if isinstance(marks, list) else [marks])]
    return [mark for mark in marks if mark.name == name]


def run_module(rank, name, tmp_path):
    """Runs every case of the module's tests that is marked for this many ranks. Returns how many ran."""
    warnings.filterwarnings("ignore", ".*(deprecated|ComplexHalf)")
    module = importlib.import_module(name)
    ran = 0
    for title, test in vars(module).items():
        if not title.startswith("test_") or title in LEFT_OUT:
            continue
        if not any(dist.get_world_size() in mark.args for mark in _marks(module, test, "ranks")):
            continue
        cases = [{"tmp_path": tmp_path} if "tmp_path" in inspect.signature(test).parameters else {}]
        for mark in _marks(module, test, "parametrize"):
            parameter = mark.args[0]
            values = [getattr(value, "values", [value])[0] for value in mark.args[1]]
            cases = [case | {parameter: value} for case in cases for value in values]
        for case in cases:
            test(**case)
            dist.barrier()
            ran += 1
    return ran


@pytest.mark.parametrize(
    ("module", "hosts"),
    [
        (test_sends_and_receives, "aab"),
        (test_sparse_all_reduce, "aba"),
        (test_tensor_kinds, "aab"),
        (test_object_calls, "abc"),
        (test_work_handles, "ab"),
        (test_groups_and_threads, "ab"),
        (test_split, "abba"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_same_holds(jobs, tmp_path, module, hosts):
    # One test makes more calls than the ledger holds, and its cost grows with the square of their number.
    ranks = jobs.start(run_module, len(hosts), module.__name__, tmp_path, hosts=hosts, buffer_size=256)
    outcomes = ranks.wait(100)
    assert all(outcome.value for outcome in outcomes), "".join(o.traceback + o.output for o in outcomes)
