"""Small scripts that use `hangless.steps`, whose state only counts. They start much sooner than a trainer."""

from launched import FORKED, hangless_run

PRELUDE = """
import os, signal, sys, time
import torch, torch.distributed as dist
import hangless

rank = int(os.environ.get("RANK", 0))
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
model = torch.nn.Linear(1, 1)
model.weight.data.zero_()
if "RANK" in os.environ:
    dist.init_process_group("gloo")

def work():
    ones = torch.ones(1)
    if dist.is_initialized():
        dist.all_reduce(ones)
    model.weight.data += 1

def count():
    return int(model.weight[0, 0].item())

def say(*words):
    if rank == 0:
        print(*words, flush=True)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def meet():
    if dist.is_initialized():
        dist.barrier()
"""


def write_script(folder, script, every=1):
    path = folder / "train.py"
    path.write_text(f"import os; os.environ['HANGLESS_SNAPSHOT_EVERY'] = '{every}'{PRELUDE}{script}")
    return str(path)


def run_script(folder, script, *words, restarts=0, forked=True, every=1, **named):
    """Runs it under `hangless run`. Forked ranks need not import torch, but never restart warm."""
    words = [
        *(FORKED if forked else ()),
        f"--max-restarts={restarts}",
        *words,
        write_script(folder, script, every),
    ]
    return hangless_run(folder, *words, **named)


def notices(ended):
    return [
        line.removeprefix("hangless: ") for line in ended.stderr.splitlines() if line.startswith("hangless: ")
    ]
