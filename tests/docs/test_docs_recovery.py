"""The page on recovery."""

import contextlib
import logging
import os
import re
import warnings

import pytest
import torch
from doc_blocks import ANY_PORT, covers, shell

import hangless

PAGE = "docs/how-to/recover-from-faults.md"
KILL = """\
    if (step, dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (700, 1, "0"):
        os.kill(os.getpid(), 9)
"""


def form(text):
    return re.sub(r"[\d.]+ s and \d+ steps?", "COST", text)


@pytest.mark.timeout(300)
@covers(PAGE, "CosineAnnealingLR", "3 --nproc-per-node", "the job had 1 fault", "--snapshot-dir")
def test_the_example_recovers_with_the_same_weights(blocks, tmp_path):
    script, with_restarts, last_lines, with_folder = (block.text for block in blocks)
    env = {"HANGLESS_HOST_ID": "node-a", "OMP_NUM_THREADS": "1", **ANY_PORT}

    def weights_after(command, script):
        (tmp_path / "train.py").write_text(script)
        ended = shell(command, tmp_path, **env)
        assert ended.returncode == 0, ended.stderr
        return torch.load(tmp_path / "weights.pt")["weight"].tolist(), ended.stderr

    healthy, _ = weights_after(with_folder, script)
    faulty = "import os\n" + script.replace("    schedule.step()\n", f"{KILL}    schedule.step()\n")
    recovered, errors = weights_after(with_restarts, faulty)
    assert recovered == healthy
    assert form(errors).endswith(form(last_lines))
    resumed, errors = weights_after(with_folder, faulty)
    assert resumed == healthy
    assert "going on from step 1000" in errors


def trains_on_batches(rank, block, folder, stop_after):
    os.environ["HANGLESS_SNAPSHOT_DIR"] = str(folder)
    os.environ["HANGLESS_SNAPSHOT_EVERY"] = "1"
    warnings.simplefilter("ignore")  # Torchdata calls a function that torch has deprecated.
    logging.getLogger("hangless").setLevel(logging.ERROR)  # It says where it saves and resumes.
    seen = []

    def train_on(batch):
        if len(seen) == stop_after:
            raise InterruptedError
        seen.append((batch.tolist(), torch.rand(1).item()))

    torch.manual_seed(0)
    with contextlib.suppress(InterruptedError):
        block.run(hangless=hangless, dataset=range(20), model=torch.nn.Linear(1, 1), train_on=train_on)
    return seen


@pytest.mark.parametrize("stop_after", [3, 5], ids=["inside an epoch", "at its end"])
@covers(PAGE, "StatefulDataLoader(")
def test_the_loader_goes_on_where_it_was(block, jobs, tmp_path, stop_after):
    [whole] = jobs.succeed(trains_on_batches, 1, block, tmp_path / "whole", None)
    [before] = jobs.succeed(trains_on_batches, 1, block, tmp_path / "parts", stop_after)
    [after] = jobs.succeed(trains_on_batches, 1, block, tmp_path / "parts", None)
    assert len(whole) == 12
    assert before + after == whole
