"""`hangless.steps` in ranks that `srun` has started, which have none of torchrun's variables."""

import pytest

from hangless.recovery.loop import _steps
from hangless.recovery.loop._own_keeper import _ranks_on_host


@pytest.mark.parametrize(
    ("variables", "count"),
    [({}, 1), ({"SLURM_GTIDS": "8,9,10"}, 3), ({"SLURM_GTIDS": "1", "LOCAL_WORLD_SIZE": "8"}, 8)],
)
def test_the_memory_check_counts_all_ranks_of_the_node(monkeypatch, variables, count):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert _ranks_on_host() == count


@pytest.mark.parametrize(("task", "said"), [("0", ["hangless: a reason"]), ("1", [])])
def test_only_the_first_task_says_that_the_loop_is_a_plain_range(monkeypatch, caplog, task, said):
    monkeypatch.setenv("SLURM_PROCID", task)
    monkeypatch.setattr(_steps, "_said", set())
    assert _steps.plain_range(3, "a reason") == range(3)
    assert caplog.messages == said
