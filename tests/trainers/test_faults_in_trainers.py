"""The mistakes that people make with trainers. Each verdict must show their own line for every side."""

import re

import pytest
from launching import SCRIPTS, launch

pytestmark = pytest.mark.timeout(600)
LIBRARIES = ["accelerate", "deepspeed", "lightning", "torchmetrics", "transformers"]


def line(library, mark):
    """The file and number of the script's line that ends with this comment."""
    script = SCRIPTS / ("common.py" if mark == "forward" else f"faulty_{library}.py")
    [number] = [n for n, text in enumerate(script.read_text().split("\n"), 1) if text.endswith(f"# {mark}")]
    return f"{script.name}:{number} in "


def training_line(library, fault):
    """The user's innermost line in a step. ZeRO stage 3 gathers parameters inside the model's `forward`."""
    # The forward pass of an evaluation still fits the other rank's, which then gets as far as `backward`.
    return line(library, "forward" if library == "deepspeed" and fault != "evaluation" else "training")


def verdict(library, folder, fault, **variables):
    finished = launch(["hangless", "run"], f"faulty_{library}", folder, fault, **variables)
    assert finished.returncode == 1, finished.stderr
    return finished.stderr[finished.stderr.rindex("\nhangless: ") :]


def row(message, rank):
    """The row of the table of calls for this rank."""
    found = re.search(rf"^  rank {rank}   .*", message, re.MULTILINE)
    assert found, message
    return found[0]


@pytest.mark.parametrize("fault", ["evaluation", "checkpoint"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_what_one_rank_does_alone(library, fault, tmp_path):
    message = verdict(library, tmp_path, fault)
    assert line(library, fault) in row(message, 0)
    assert training_line(library, fault) in row(message, 1)
    assert re.search(r", via (accelerate|deepspeed|lightning|torchmetrics|transformers)/", row(message, 0))
    assert "Their stacks part" in message


@pytest.mark.parametrize(("fault", "still_training"), [("early stop", 1), ("uneven", 0)])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_rank_that_takes_fewer_steps(library, fault, still_training, tmp_path):
    message = verdict(library, tmp_path, fault)
    assert training_line(library, fault) in row(message, still_training)
    # These make calls of their own to end an epoch, so only the library's frames tell the sides apart.
    mark = "training" if library in ("lightning", "transformers") else "afterwards"
    assert line(library, mark) in row(message, 1 - still_training)
    assert "Their stacks part" in message


def test_metrics_that_are_logged_in_different_orders(tmp_path):
    message = verdict("lightning", tmp_path, "order", HANGLESS_CALL_SITES="error")
    assert line("lightning", "early metric") in row(message, 0)
    assert line("lightning", "common metric") in row(message, 1)
