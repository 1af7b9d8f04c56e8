"""Runs a scenario as a real job, and looks at what became of it."""

import ctypes
import inspect
import os
import re
import signal
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from waiting import LIMIT, until

import hangless
from hangless.record._reader import open_ledger
from hangless.testing.processes._launch import launch

LONG = 600


def _main(rank, world_size, init_method, scenario, timeout, hosts, args):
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
    """With `timeout=None` the scenario gets `(rank, world_size, init_method)` and makes its own group."""

    def __init__(self, folder, hosts=""):
        self.folder = folder
        self._hosts = hosts
        self._started = []

    def start(self, scenario, size, *args, timeout=LONG, hosts="", **settings):
        """`hosts` has a letter for each rank; ranks with different letters behave as on separate hosts."""
        env = {"HANGLESS_DIR": str(self.folder), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {f"HANGLESS_{name.upper()}": str(value) for name, value in settings.items()}
        self._started.append(
            launch(_main, size, scenario, timeout, hosts or self._hosts * size, args, env=env)
        )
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
    """The monitors whose job has this folder or name."""
    lines = ((p, " ".join(p.info["cmdline"] or ())) for p in psutil.process_iter(["cmdline"]))
    return [p for p, line in lines if "hangless.monitor._start" in line and str(marker) in line]


def own_monitor():
    """Waits until this rank's monitor is up."""

    def find():
        found = monitors_of(dist.group.WORLD._group.job.info.name)
        link = dist.group.WORLD._group.job.watchdog._link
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


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    time.sleep(LONG)


def hold_the_gil_asleep(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def hold_the_gil_busy():
    re.match(r"(a+)+b", "a" * 64)


def is_waiting(pid, folder, kind):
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
                op.state == "pending" and op.kind == kind and op.waited > 0.05 for op in snapshot.operations
            )
    return False


def store_on_rank_0(rank, world_size, init_method):
    files = dist.FileStore(init_method.removeprefix("file://"))
    if rank:
        return dist.TCPStore("127.0.0.1", int(files.get("port")), world_size)
    store = dist.TCPStore("127.0.0.1", 0, world_size, is_master=True, wait_for_workers=False)
    files.set("port", str(store.port))
    return store
