"""Runs a scenario as a real job, and looks at what became of it."""

import contextlib
import ctypes
import inspect
import json
import os
import re
import signal
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from quick_exit import quick_exit
from waiting import LIMIT, until

import hangless
from hangless.record._reader import open_ledger
from hangless.testing.processes._launch import launch, preload

LONG = 600


def _main(rank, world_size, init_method, scenario, timeout, hosts, full_exit, args):
    with contextlib.nullcontext() if full_exit else quick_exit():
        if hosts:
            os.environ["HANGLESS_HOST_ID"] = f"host-{hosts[rank]}"
        if timeout is None:
            return scenario(rank, world_size, init_method, *args)
        dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
        dist.barrier()  # Starting takes as long as it takes; only then does a short timeout apply.
        dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
        result = scenario(rank, *args)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result


class Jobs:
    """Starts jobs whose ranks each call `scenario(rank, *args)` with the default group ready.

    With `timeout=None` the scenario gets `(rank, world_size, init_method, *args)` and makes its own group.
    Unless `full_exit` is set, ranks skip the interpreter's teardown, as `quick_exit.py` explains.
    """

    def __init__(self, folder, hosts=""):
        self.folder = folder
        self.full_exit = False
        self._hosts = hosts
        self._started = []

    def start(self, scenario, size, *args, timeout=LONG, hosts="", full_exit=False, **settings):
        """`hosts` has a letter for each rank; ranks with different letters behave as on separate hosts."""
        # Each rank would import these. So importing a file of scenarios must start no thread.
        preload(__name__, scenario.__module__, "hangless.c10d._api", "hangless.c10d._create")
        env = {"HANGLESS_DIR": str(self.folder), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {f"HANGLESS_{name.upper()}": str(value) for name, value in settings.items()}
        hosts = hosts or self._hosts * size
        full_exit = full_exit or self.full_exit
        self._started.append(launch(_main, size, scenario, timeout, hosts, full_exit, args, env=env))
        return self._started[-1]

    def run(self, scenario, size, *args, ranks=None, **settings):
        """The outcomes of `ranks`, by default all."""
        return self.start(scenario, size, *args, **settings).wait(LIMIT, ranks)

    def succeed(self, scenario, size, *args, **settings):
        """The values of a job that must end well and print nothing."""
        outcomes = self.run(scenario, size, *args, **settings)
        assert [(o.exit_code, o.output) for o in outcomes] == [(0, "")] * size
        return [outcome.value for outcome in outcomes]

    def monitors(self):
        return monitors_of(self.folder)

    def output(self):
        """All that the last job printed, once its monitor has left."""
        until(lambda: not self.monitors())
        return self.output_so_far()

    def output_so_far(self):
        ranks = self._started[-1]
        return "".join(ranks.output(rank) for rank in range(len(ranks.pids)))

    def close(self):
        for ranks in self._started:
            ranks.close()
        until(lambda: not self.monitors())


def monitors_of(marker):
    """The monitors whose job has exactly this name, or keeps its files under this folder.

    Tests signal what this returns, so it must find no monitor of another test, and no process that only
    mentions one. A job's name is random, and each test has a folder of its own.
    """
    monitors = []
    for pid in psutil.pids():
        if _is_monitor_of(pid, marker):
            with contextlib.suppress(psutil.NoSuchProcess):
                # It notes its start time, and so signals no later process with the same pid.
                process = psutil.Process(pid)
                if _is_monitor_of(pid, marker):  # The pid may have changed hands before that.
                    monitors.append(process)
    return monitors


def _is_monitor_of(pid, marker):
    """A monitor's command line is `python -S -c PROGRAM DESCRIPTOR JOB ...`, with the job as JSON."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:  # Tests poll, and psutil is slower.
            _, _, option, program, _, description, *_ = file.read().split(b"\0")
        if option != b"-c" or b"hangless.monitor._start" not in program:
            return False
        job = json.loads(description)
    except (OSError, ValueError):
        return False
    folders = filter(None, [job["ledger_folder"], job["report_folder"]])
    return job["name"] == marker or any(Path(folder).is_relative_to(marker) for folder in folders)


def own_monitor():
    """Waits until this rank's monitor is up."""

    def find():
        found = monitors_of(dist.group.WORLD._group.context.info.name)
        link = dist.group.WORLD._factory.job.watchdog._monitor
        return len(found) == 1 and link.socket and link._answer_due is None and found[0]

    return until(find)


def verdict_of(outcomes, cause, culprits):
    """The one verdict that all these ranks must have raised or returned."""
    errors = [outcome.error or outcome.value for outcome in outcomes]
    for error, outcome in zip(errors, outcomes, strict=True):
        assert isinstance(error, hangless.CollectiveError), outcome.traceback + outcome.output
        assert (error.verdict.cause, error.verdict.culprits) == (cause, culprits), str(error)
    return str(errors[0])


def caught(call, *args, **named):
    try:
        call(*args, **named)
    except hangless.CollectiveError as error:
        return error
    raise AssertionError("no CollectiveError was raised")


def line_of(function, text):
    """The file and number of the one line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    [offset] = [index for index, line in enumerate(lines) if text in line]
    return f"{os.path.basename(inspect.getsourcefile(function))}:{first + offset}"


def all_reduce(group=None, **named):
    return dist.all_reduce(torch.ones(4), group=group, **named)


def meet(name):
    """Waits for all ranks through the store, with no call that a backend or a recorder would see."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name} {dist.get_rank()}", "")
    store.wait([f"{name} {rank}" for rank in range(dist.get_world_size())])


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    time.sleep(LONG)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def hold_the_gil_asleep(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def hold_the_gil_busy():
    re.match(r"(a+)+b", "a" * 64)


def is_waiting(pid, folder, kind, for_longer_than=0.05):
    """Whether that rank has been blocked on a call of that kind."""
    for path in folder.glob("*/rank-*.ledger"):
        try:
            ledger = open_ledger(path)
        except ValueError:
            continue
        snapshot = ledger.snapshot()
        ledger.close()
        if snapshot.pid == pid:
            return any(
                op.state == "pending" and op.kind == kind and op.waited > for_longer_than
                for op in snapshot.operations
            )
    return False


def store_on_rank_0(rank, world_size, init_method):
    files = dist.FileStore(init_method.removeprefix("file://"))
    if rank:
        return dist.TCPStore("127.0.0.1", int(files.get("port")), world_size)
    store = dist.TCPStore("127.0.0.1", 0, world_size, is_master=True, wait_for_workers=False)
    files.set("port", str(store.port))
    return store
