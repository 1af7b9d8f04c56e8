"""Runs a correct program on a stock backend and then under hangless, and compares the jobs.

A *program* is a function `program(rank, device, *args)` that two ranks call with the default group ready.
It asserts what it can know by itself, and returns a dict of what must be the same as on the stock backend.
What differs between versions of torch belongs in that dict, and not in an assertion.
Pytest does not rewrite assertions in the ranks, so give each the value that it should show.

The stock backend is NCCL on a GPU, and Gloo on the CPU.
A program runs on the CPU too, so that its own mistakes are found without a GPU.
"""

import contextlib
import faulthandler
import math
import os
import re
import socket
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import share_one_gpu
from jobs import meet
from program_parts import SIZE, synchronize

from hangless.rank._job import running_jobs
from hangless.testing.processes._preload import preload

STOCK, TAKEOVER, WATCH, BACKEND = "stock", "takeover", "watch", "backend hangless"
ALL_MODES = (TAKEOVER, WATCH, BACKEND)
UNCHANGED_SCRIPT = (TAKEOVER, WATCH)
"""The modes in which the program asks for the stock backend."""

JOB_LIMIT = 60
SLOW_JOB_LIMIT = 120
"""In seconds, for a job that compiles or imports a large library."""
TEST_LIMIT = 400
"""In seconds. Every job of a test may hang, and the test still reports each of them."""
# After one rank has failed, how many seconds the other has to print its own error.
_LAST_WORDS = 2
# The name, unless it is a part of a path.
_OUR_NAME = re.compile(r"(?<![\w/-])hangless(?![\w/-])")
# How many characters of a rank's output a failure shows.
_HEAD_SHOWN = 1000
_TAIL_SHOWN = 4000


@dataclass(frozen=True)
class _Setup:
    """How the ranks of one job start."""

    mode: str
    device: torch.device
    folder: str
    store_port: int
    binds_device: bool
    makes_own_group: bool
    limit: float


def _stock_backend(device):
    return "nccl" if device.type == "cuda" else "gloo"


def _start(rank, setup):
    # The test's process has the store, as torchrun's agent would.
    os.environ.update(MASTER_PORT=str(setup.store_port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.chdir(setup.folder)
    on_gpu = setup.device.type == "cuda"
    if on_gpu:
        os.environ["LOCAL_RANK"] = "0"  # Libraries choose their GPU by it.
        share_one_gpu(rank)
    if not setup.makes_own_group:
        backend = "hangless" if setup.mode == BACKEND else _stock_backend(setup.device)
        dist.init_process_group(backend, device_id=setup.device if setup.binds_device and on_gpu else None)
        # Gloo fails to connect a rank whose peer has already left, and a program need not make any call.
        # A barrier would take the place of the program's first call, on which NCCL connects.
        meet("connected")


def _assert_runs_in(mode):
    """A setting that had no effect would compare the stock backend with itself."""
    assert dist.get_world_size() == SIZE
    assert hasattr(type(dist.group.WORLD), "_is_hangless") == (mode in (TAKEOVER, BACKEND))
    assert bool(running_jobs()) == (mode != STOCK)


def _without_tensors(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _without_tensors(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_tensors(part) for part in value]
    return value


def _main(rank, world_size, init_method, program, setup, args):
    faulthandler.enable(all_threads=False)
    faulthandler.dump_traceback_later(setup.limit * 0.9)  # Shows where a job that hangs is waiting.
    _start(rank, setup)
    result = _without_tensors(program(rank, setup.device, *args))
    assert result, "the program returns nothing to compare"
    _assert_runs_in(setup.mode)
    synchronize(setup.device)
    dist.destroy_process_group()
    return result


def _differences(ours, stock, place):
    """Yields a line for each value that differs. Floats may differ by rounding."""
    if isinstance(ours, dict) and isinstance(stock, dict) and ours.keys() == stock.keys():
        for key in stock:
            yield from _differences(ours[key], stock[key], f"{place}[{key!r}]")
    elif isinstance(ours, list) and isinstance(stock, list) and len(ours) == len(stock):
        for index in range(len(stock)):
            yield from _differences(ours[index], stock[index], f"{place}[{index}]")
    else:
        are_floats = isinstance(ours, float) and isinstance(stock, float)
        if not (math.isclose(ours, stock, rel_tol=1e-5, abs_tol=1e-6) if are_floats else ours == stock):
            yield f"{place} is {ours!r}, and on stock {stock!r}"


@contextlib.contextmanager
def _store_on_loopback():
    """Serves a store, and yields its port. Left to itself, a TCPStore listens on every address."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
    yield port
    del store


def _exit_codes(ranks, limit):
    """Waits for the ranks, but not for the peer of one that failed. None stands for a rank that runs on."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        codes = [process.poll() for process in ranks.processes]
        if any(codes) or None not in codes:
            break
        time.sleep(0.01)
    deadline = min(deadline, time.monotonic() + _LAST_WORDS)
    return [process.poll(deadline) for process in ranks.processes]


def _first_error(ranks, codes):
    """One line on the lowest rank that failed."""
    rank = next(rank for rank, code in enumerate(codes) if code)
    [outcome] = ranks.wait(0, [rank])
    if outcome.error is None:
        return f"rank {rank} ended with status {outcome.exit_code}"
    first_line = str(outcome.error).partition("\n")[0]
    return f"rank {rank} raised {type(outcome.error).__name__}: {first_line}"


def _shortened(output):
    """Its beginning and, with more room since a traceback ends there, its end."""
    if len(output) <= _HEAD_SHOWN + _TAIL_SHOWN:
        return output
    return f"{output[:_HEAD_SHOWN]}\n[...]\n{output[-_TAIL_SHOWN:]}"


class _JobFailed(Exception):
    """A job did not end well. Its arguments are one line that says how, and the details."""


class Programs:
    """Runs programs on one device."""

    def __init__(self, jobs, device, folder):
        self.device = device
        self._jobs = jobs
        self._folder = folder

    def compare(
        self, program, *args, modes=ALL_MODES, binds_device=False, makes_own_group=False, limit=JOB_LIMIT
    ):
        """Fails the test unless, in each of `modes`, `program` gives stock's result and hangless is silent.

        With `binds_device`, a group on the GPU gets a `device_id`.
        With `makes_own_group`, the program calls `init_process_group` itself.
        """

        def run(mode):
            folder = self._folder / mode.replace(" ", "-")
            folder.mkdir()
            with _store_on_loopback() as port:
                setup = _Setup(mode, self.device, str(folder), port, binds_device, makes_own_group, limit)
                return self._run(program, setup, args)

        try:
            stock = run(STOCK)
        except _JobFailed as failure:
            how, details = failure.args
            message = f"FAILS ON STOCK, so hangless was not tried: {how}\n{details}"
            raise pytest.fail.Exception(message, pytrace=False) from None
        failures = {}
        for mode in modes:
            try:
                if differences := list(_differences(run(mode), stock, "result of rank")):
                    failures[mode] = "the results differ", "\n".join(differences[:10])
            except _JobFailed as failure:
                failures[mode] = failure.args
        if failures:
            first_how, _ = next(iter(failures.values()))
            lines = [f"passes on stock, but fails under {', '.join(failures)}: {first_how}"]
            lines += [f"=== {mode}: {how}\n{details}" for mode, (how, details) in failures.items()]
            pytest.fail("\n".join(lines), pytrace=False)

    def _run(self, program, setup, args):
        """Runs one job, and returns its ranks' results."""
        preload(program.__module__, "hangless.c10d._watching")
        settings = {TAKEOVER: {"takeover": _stock_backend(self.device)}, WATCH: {"watch": 1}}
        ranks = self._jobs.start(
            _main, SIZE, program, setup, args, timeout=None, **settings.get(setup.mode, {})
        )
        codes = _exit_codes(ranks, setup.limit)
        if codes != [0] * SIZE:
            outputs = [f"--- rank {rank}\n{_shortened(ranks.output(rank))}" for rank in range(SIZE)]
            how = _first_error(ranks, codes) if any(codes) else f"it still ran after {setup.limit} s"
            ranks.close()
            raise _JobFailed(how, "\n".join(outputs))
        output = self._jobs.output()
        if _OUR_NAME.search(output):
            raise _JobFailed("hangless printed something", _shortened(output))
        return [outcome.value for outcome in ranks.wait(0)]
