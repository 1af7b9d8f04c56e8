"""The demo's last part: a rank is killed in training, and the job still ends with the same weights."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import torch

from hangless.cli._terminal import CommandError, busy, print_notice, print_text
from hangless.cli.bench._jobs import job_environment, with_output_tail
from hangless.cli.demo import _recovery_script as script
from hangless.cli.demo._digits import load_digits

# After this the job is ended. It takes some seconds, unless torch is imported from a cold network disk.
_JOB_TIMEOUT = 600.0
_LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def _run_job(folder: Path, env: dict[str, str]) -> str:
    """Run the script under `hangless run`, and return what that has printed."""
    command = [sys.executable, "-m", "hangless", "run", *_LOOPBACK, "--nproc-per-node=2", "--max-restarts=1"]
    command += ["-m", script.__name__, str(folder)]
    # Torchrun also takes its options from variables.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    with subprocess.Popen(
        command,
        env=inherited | env | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=_JOB_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise CommandError(f"the job did not end within {_JOB_TIMEOUT:g} s") from None
        finally:
            launcher.terminate()  # If it still runs. It ends its ranks.
    if launcher.returncode:
        raise CommandError(with_output_tail(f"the job ended with status {launcher.returncode}", output))
    return output


def show_recovery() -> bool:
    """Run the job and print what happened. Return whether it recovered, and with the same weights."""
    with job_environment() as (folder, env), busy(" training under hangless run --max-restarts 1"):
        data, _ = load_digits()
        torch.save([data.images, data.labels], folder / script.DATA_FILE)
        output = _run_job(folder, env)
        recovered, undisturbed = torch.load(folder / script.WEIGHTS_FILE)
    for line in output.splitlines():
        if line.startswith(("hangless: ", "  in step ")):
            print_text(line, indent=3)
    if "going on from step" not in output or not torch.equal(recovered, undisturbed):
        print_notice("the job should have gone on from a snapshot, and ended with the same weights")
        return False
    print_text(
        f"\nAt the end, all {len(recovered):,} weights have the same bits as without the fault.",
        indent=3,
    )
    return True
