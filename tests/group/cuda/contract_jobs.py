"""Runs two ranks on torch's NCCL backend alone, with no hangless group, for the doubles' contract tests.

A test holds a call up by letting rank 1 join it only when rank 0 says so through the store.
On a real GPU, a copy from the host or the first use of a kernel can wait for a stuck kernel.
So a scenario makes its tensors and streams first.
"""

import os
import threading
import time
import traceback

import torch
import torch.distributed as dist
from gpu_jobs import GPU, on_gpu
from jobs import until

from hangless.compat import _nccl

NAMES = _nccl.GroupNames("contract", "contract", (0, 1))
# Streams that share one of the GPU's queues can hold each other up. By default there are only 8 queues.
_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}


class Rank:
    """One rank's backend, and its messages to the other rank."""

    def __init__(self, rank, init_method):
        self.rank = rank
        self.nccl = None
        self._store = dist.FileStore(init_method.removeprefix("file://"))

    def store(self, name):
        return dist.PrefixStore(name, self._store)

    def tell(self, word):
        self._store.set(f"{word}-{self.rank}", "")

    def hear(self, word):
        def has_said(what):
            return self._store.check([f"{what}-{1 - self.rank}"])

        until(lambda: has_said(word) or has_said("failed"))
        assert has_said(word), "the other rank has failed"

    def make_backend(self):
        self.nccl = _nccl.new_nccl(self.store("nccl"), self.rank, NAMES, None, GPU.index)

    def warm_up(self):
        """After this, an all-reduce of one element no longer waits on the host."""
        if self.nccl is None:
            self.make_backend()
        assert self.sum_of(1) == 2

    def all_reduce(self, tensor, is_async=False):
        options = dist.AllreduceOptions()
        options.asyncOp = is_async
        return self.nccl.group.allreduce([tensor], options)

    def sum_of(self, value):
        self.all_reduce(tensor := on_gpu([value]))
        return tensor.item()

    def join_when_told(self):
        """Rank 1's half of a call that rank 0 looks at while it is stuck. It adds 1."""
        self.hear("join")
        self.sum_of(1)

    def abort(self):
        nccl, self.nccl = self.nccl, None
        nccl.backend.abort()

    def leave(self):
        """Waits for the other rank, which would take an earlier end for a failure of the network."""
        self.tell("done")
        self.hear("done")
        if self.nccl:
            self.abort()


class Background(threading.Thread):
    """Runs a function that may block on a thread of its own."""

    def __init__(self, function, *args):
        super().__init__(daemon=True)
        self._call = lambda: function(*args)
        self._value = self.error = None
        self.start()

    def run(self):
        try:
            self._value = self._call()
        except Exception as error:
            self.error = error

    def has_ended(self):
        return not self.is_alive()

    def result(self):
        until(self.has_ended)
        if self.error:
            raise self.error
        return self._value


def mark(stream=None):
    """An event behind all that the stream, by default the current one, has been given so far."""
    event = torch.cuda.Event()
    event.record(stream)
    return event


def stays_false(*conditions):
    """For what must not come about. A slow machine can hide a mistake here, but cannot fail a test."""
    time.sleep(0.2)
    return not any(condition() for condition in conditions)


def main(rank, size, init_method, scenario, *args):
    me = Rank(rank, init_method)
    try:
        scenario(me, *args)
        me.leave()
    except BaseException:
        traceback.print_exc()
        me.tell("failed")
        os._exit(1)  # An ordinary exit would wait for a stuck kernel.


def check(gpus, scenario, *args, env=(), ranks=None):
    """Has both ranks run `scenario(me, *args)`. Those in `ranks`, by default both, must end well."""
    gpus.succeed(main, 2, scenario, *args, init=None, env=_ENVIRONMENT | dict(env), ranks=ranks)
