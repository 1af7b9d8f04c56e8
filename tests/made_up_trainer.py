"""A small installed package that makes collective calls for its user, as a trainer does."""

import importlib
import sys

FILES = {
    "__init__.py": "",
    "torch.py": """
import torch
import torch.distributed as dist

def average(size=4, **options):
    return dist.all_reduce(torch.ones(size), **options)

def share():
    dist.broadcast(torch.ones(1), 0)
""",
    "arguments.py": """
import dataclasses
import torch.distributed as dist

@dataclasses.dataclass
class Arguments:
    def __post_init__(self):
        dist.barrier()
""",
    "loop.py": """
import threading
import torch.distributed as dist
from coach import torch as comm

def fit(callback=lambda: None, steps=2):
    for _ in range(steps):
        comm.average()
        callback()
    comm.share()

def evaluate():
    comm.average(8)

def start():
    return comm.average(async_op=True)

def in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name="saver")
    thread.start()
    return thread
""",
}


def install(folder):
    """Writes the package `coach` to a site-packages in this folder, which it returns."""
    packages = folder / "lib" / "site-packages"
    (packages / "coach").mkdir(parents=True)
    for name, source in FILES.items():
        (packages / "coach" / name).write_text(source)
    return str(packages)


def load(packages):
    """Imports the package in a rank, and returns its module `loop`."""
    sys.path.append(packages)
    return importlib.import_module("coach.loop")
