"""`hangless demo`, from the training to the reports that its verdicts point to."""

import re
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from command_line import invoke, invoke_json

from hangless.cli.demo import _demo, _digits, _play
from hangless.record._verdict import Cause, Verdict


@pytest.mark.timeout(240)
def test_the_demo_trains_shows_three_verdicts_and_recovers(tmp_path):
    result = invoke("demo", HANGLESS_DIR=str(tmp_path))
    assert (result.exit_code, result.stderr) == (0, "")
    accuracies = dict(re.findall(r"^ +(Gloo|hangless) +([\d.]+)%", result.stdout, re.MULTILINE))
    assert accuracies.keys() == {"Gloo", "hangless"}
    assert all(float(accuracy) > 90 for accuracy in accuracies.values())
    _, watched, killed, mismatched, recovered = re.split(r"^[2-5]\. ", result.stdout, flags=re.MULTILINE)
    assert re.search(r"reported this [\d.]+ m?s later", watched)
    assert "rank 2 called a different collective" in watched
    assert "CollectiveError" not in watched
    assert "CollectiveError: rank 2 died" in killed
    assert "CollectiveError: rank 2 called a different collective" in mismatched
    assert "in step 1400: rank 1 on" in recovered
    assert "all 9,610 weights have the same bits as without the fault" in recovered
    hints = result.stdout.rpartition("\n\n")[2].splitlines()
    assert "hangless run --watch" in hints[0]
    # The verdicts point to reports, so those must stay.
    found = invoke_json("explain", tmp_path, status=1)
    assert (found["cause"], found["other_jobs"]) == ("mismatch", 2)


@pytest.mark.parametrize(
    "reported",
    [
        None,
        _play.Reported(Verdict(Cause.DEADLOCK, (2,), "another cause"), 1.0),
        _play.Reported(Verdict(Cause.MISMATCH, (0,), "another culprit"), 1.0),
    ],
    ids=["no report", "wrong cause", "wrong culprit"],
)
def test_the_demo_fails_unless_the_watched_job_gets_the_right_verdict(monkeypatch, reported):
    monkeypatch.setattr(_demo, "_train", lambda *_: True)
    monkeypatch.setattr(_demo, "_show_fault", lambda *_: True)
    monkeypatch.setattr(_demo, "_show_recovery", lambda *_: True)
    monkeypatch.setattr(_play, "play_watched", lambda *_, **__: reported)
    result = invoke("demo")
    assert result.exit_code == 1
    assert "should have got the verdict 'mismatch' on rank 2" in result.stderr


def count_models_that_outlive_the_group(rank, world_size, init_method):
    models, counts = weakref.WeakSet(), []
    wrap, destroy = _digits.DistributedDataParallel, dist.destroy_process_group

    def wrap_and_note(network):
        models.add(model := wrap(network))
        return model

    def count_and_destroy():
        counts.append(len(models))
        destroy()

    data = _digits.Digits(torch.zeros(32, 64), torch.zeros(32, dtype=torch.long))
    with (
        mock.patch.object(_digits, "DistributedDataParallel", wrap_and_note),
        mock.patch.object(dist, "destroy_process_group", count_and_destroy),
    ):
        _digits.train(rank, world_size, init_method, "gloo", data, data)
    return counts


@pytest.mark.uses_dynamo
def test_the_model_is_freed_before_the_gloo_group(jobs):
    """In the other order, torch deadlocks in about one run of a hundred on a busy machine."""
    assert jobs.succeed(count_models_that_outlive_the_group, 1, timeout=None) == [[0]]


def test_without_scikit_learn_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    result = invoke("demo")
    assert (result.exit_code, result.stdout) == (2, "")
    assert 'pip install ".[demo]"' in result.stderr
