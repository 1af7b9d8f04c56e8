"""The tests of calls on one host, run between hosts."""

import importlib
import inspect
import warnings

import pytest
import torch.distributed as dist

LEFT_OUT = {
    "test_calls_progress_while_the_gil_is_held",  # Between hosts, Python moves them.
    "test_methods_after_a_failure",  # It would fail the group for the tests that follow.
}


def _marks(module, test, name):
    marks = getattr(module, "pytestmark", [])
    marks = [*getattr(test, "pytestmark", []), *(marks if isinstance(marks, list) else [marks])]
    return [mark for mark in marks if mark.name == name]


def run_module(rank, name, tmp_path):
    warnings.filterwarnings("ignore", ".*(deprecated|ComplexHalf)")
    module, ran = importlib.import_module(name), 0
    for title, test in vars(module).items():
        if not title.startswith("test_") or title in LEFT_OUT:
            continue
        if not any(dist.get_world_size() in mark.args for mark in _marks(module, test, "ranks")):
            continue
        cases = [{"tmp_path": tmp_path} if "tmp_path" in inspect.signature(test).parameters else {}]
        for mark in _marks(module, test, "parametrize"):
            name, values = mark.args[0], [getattr(value, "values", [value])[0] for value in mark.args[1]]
            cases = [case | {name: value} for case in cases for value in values]
        for case in cases:
            test(**case)
            dist.barrier()
            ran += 1
    return ran


@pytest.mark.parametrize(
    ("name", "hosts"),
    [
        ("collectives.test_sends_and_receives", "aab"),
        ("collectives.test_sparse_all_reduce", "aba"),
        ("collectives.test_tensor_kinds", "aab"),
        ("collectives.test_object_calls", "abc"),
        ("collectives.test_work_handles", "ab"),
        ("collectives.test_groups_and_threads", "ab"),
        ("groups.test_split", "abba"),
    ],
)
def test_the_same_holds(jobs, tmp_path, name, hosts):
    outcomes = jobs.start(run_module, len(hosts), name, tmp_path, hosts=hosts).wait(100)
    assert all(outcome.value for outcome in outcomes), "".join(o.traceback + o.output for o in outcomes)
