"""The manual's examples on restarting a trainer, with one rank killed in a step and one in a checkpoint.

`tests/docs` imports this file to see which blocks it covers, so it must import no trainer.
"""

import shutil
from pathlib import Path

import pytest
from doc_blocks import ANY_PORT, covers, shell

pytestmark = pytest.mark.timeout(900)
PAGE = "docs/how-to/restart-a-trainer.md"
SCRIPTS = Path(__file__).with_name("scripts")
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true", "HF_HUB_OFFLINE": "1"}
# Three epochs of six steps.
ALL_STEPS = 18


def train(library, command, example, folder, **variables):
    """Returns the job's errors, and for each rank its last attempt, the steps of that and its weights."""
    folder.mkdir()
    shutil.copy(SCRIPTS / "restarted.py", folder)
    shutil.copy(SCRIPTS / f"restarted_{library}.py", folder / "train.py")
    (folder / "example.py").write_text(example.text)
    finished = shell(command, folder, timeout=280, **ANY_PORT, **ON_CPU, **variables)
    assert finished.returncode == 0, finished.stderr
    results = [(folder / f"result-{rank}").read_text().split() for rank in range(2)]
    return finished.stderr, [(int(attempt), int(steps), weights) for attempt, steps, weights in results]


def check_restarts(library, blocks, folder, killed, resumed_at):
    command, example = blocks
    _, healthy = train(library, command.text, example, folder / "healthy")
    assert [(attempt, steps) for attempt, steps, _ in healthy] == [(0, ALL_STEPS)] * 2
    watching = command.text.replace("hangless run", "hangless run --watch")
    for name, line in {"takeover": command.text, "watch": watching}.items():
        errors, restarted = train(library, line, example, folder / name, WITH_FAULTS="1")
        assert restarted == [(2, ALL_STEPS - resumed_at, weights) for _, _, weights in healthy], errors
        *attempts, _ = errors.split("hangless: starting the ranks again")
        for rank, attempt in zip(killed, attempts, strict=True):
            assert f"hangless: rank {rank} died of SIGKILL" in attempt


@covers(PAGE, "--max-restarts", "WholeFiles")
def test_lightning_resumes_from_the_last_whole_epoch_to_the_same_weights(blocks, tmp_path):
    check_restarts("lightning", blocks, tmp_path, killed=[1, 0], resumed_at=6)


@covers(PAGE, "--max-restarts", "MarkComplete")
def test_transformers_resumes_within_an_epoch_to_the_same_weights(blocks, tmp_path):
    check_restarts("transformers", blocks, tmp_path, killed=[1, 1], resumed_at=8)
