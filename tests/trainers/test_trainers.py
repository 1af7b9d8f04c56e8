"""Unchanged Lightning, accelerate and transformers scripts under `hangless run`, beside torchrun."""

import pytest
from launching import launch

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.parametrize("library", ["accelerate", "lightning", "transformers"]),
]


def results(finished):
    return [line.split()[1:] for line in finished.stdout.splitlines() if line.startswith("result ")]


def test_it_trains_to_the_same_weights(library, tmp_path):
    # Its exit status is not looked at: stock Gloo at times aborts as the interpreter ends.
    [(backend, kind, weights), *_] = results(launch(["torch.distributed.run"], f"with_{library}", tmp_path))
    assert kind == "ProcessGroup"
    ours = launch(["hangless", "run"], f"with_{library}", tmp_path)
    assert ours.returncode == 0, ours.stderr
    assert [(name, kind, float(own)) for name, kind, own in results(ours)] == [
        (backend, "ProcessGroupHangless", pytest.approx(float(weights), rel=1e-6))
    ] * 2


def test_a_failure_ends_with_its_verdict(library, tmp_path):
    finished = launch(["hangless", "run"], f"with_{library}", tmp_path, "fail")
    assert finished.returncode == 1
    last_words = finished.stderr[finished.stderr.rindex("hangless: rank") :]
    assert last_words.startswith("hangless: rank 1 raised KeyError"), finished.stderr
    assert "Traceback" not in last_words
