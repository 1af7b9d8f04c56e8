"""A program that goes through each moment at which torch is patched, and prints what it finds changed.

It looks for hangless's code in torch itself, and knows nothing of the list of patches.
"""

import argparse
import importlib
import json
import os
import sys
from datetime import timedelta
from types import FunctionType

import torch
import torch.distributed as dist

import hangless

TIMEOUT = timedelta(seconds=1234)


def is_ours(value):
    if type(value) is staticmethod:
        value = value.__func__
    if type(value) is FunctionType:  # `functools.wraps` gives a wrapper the original's `__module__`.
        return value.__code__.co_filename.startswith(hangless.__path__[0])
    kind = value if issubclass(type(value), type) else type(value)
    return value is TIMEOUT or str(kind.__module__).startswith("hangless")


def patched_targets():
    """The names of torch's functions, methods and operators that are ours."""
    found = set()
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]:
        for name, value in list(vars(module).items()):
            if is_ours(value):
                found.add(name)
            elif issubclass(type(value), type):
                found |= {f"{value.__name__}.{key}" for key, member in vars(value).items() if is_ours(member)}
    for implementation in torch.library._impls:
        operator = "::".join(implementation.split("/")[:2])
        if hangless.__path__[0] in torch._C._dispatch_dump(operator):
            found.add(operator)
    return found


def make_first_group():
    dist.init_process_group("hangless", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()


def import_nn():
    importlib.import_module("torch.distributed.nn")


def prepare_for_gpus():
    from hangless.compat import _graphs

    _graphs.captures()


def watch_first_group():
    os.environ["HANGLESS_WATCH"] = "1"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()


def launch_nothing():
    from hangless.compat import _elastic

    _elastic.torchrun.run = lambda arguments: None
    _elastic.launch(argparse.Namespace(), supervisor=None)


def prepare_test_rank():
    from hangless.compat import _test_state

    _test_state.set_timeout_of_new_groups(TIMEOUT)
    _test_state.on_stock_point_to_point(lambda: None)


MOMENTS = (
    lambda: None,
    make_first_group,
    import_nn,
    prepare_for_gpus,
    watch_first_group,
    launch_nothing,
    prepare_test_rank,
)

if __name__ == "__main__":
    known = set()
    for reach_moment in MOMENTS:
        reach_moment()
        new = patched_targets() - known
        known |= new
        print(json.dumps(sorted(new)))
