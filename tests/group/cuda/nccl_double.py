"""Stands in for both generations of torch's NCCL backend."""

import enum
import os
import time
import types
from pathlib import Path

import cuda_double as cuda
import nccl_kernels as kernels
import torch.distributed as dist
from nccl_group import Group

from hangless.compat import _cuda, _nccl

backends = []


class aborts:
    together = None
    """A barrier, for aborts that can end only once others have begun."""


class ErrorType(enum.IntEnum):
    SUCCESS = 0
    COMM_ERROR = 2


class Options:
    def __init__(self):
        self.is_high_priority_stream = False
        self.config = types.SimpleNamespace(max_ctas=None)
        self.split_from = self.split_color = None


class Backend:
    Options = Options

    def __init__(self, store, rank, size, options):
        self.store, self.options, self.environment = store, options, dict(os.environ)
        self.link, self.stream = kernels.Link(None, rank, size), cuda.Stream()
        self.error, self.ended_by, self.bound_device_id = ErrorType.SUCCESS, [], None
        self.is_connected = self.was_split_off = False
        self.pair_streams = {}
        backends.append(self)

    def rank(self):
        return self.link.rank

    def size(self):
        return self.link.size

    def get_error(self):
        return self.error

    def stream_for(self, peer):
        """The stream of an asynchronous call. `peer` is None unless it is a lone send or receive."""
        return self.stream

    def meet(self, what, ranks):
        if self.link.folder is None:
            name = self.store.compare_set("id", "", os.urandom(8).hex()).decode()
            self.link.folder = Path(os.environ["NCCL_DOUBLE_DIR"], name)
            self.link.folder.mkdir(exist_ok=True)
        self.link.meet(what, ranks)

    def eager_connect_single_device(self, device):
        assert not self.is_connected
        if parent := self.options.split_from:
            assert 0 <= self.options.split_color < 2**31
            parent.perform_nocolor_split(device)
            self.was_split_off = True
        if self.rank() == 0:
            self.store.set("ready", "")
        self.store.get("ready")  # It keeps the store's connection busy meanwhile.
        self.meet("connect", range(self.size()))
        self.is_connected = True

    def perform_nocolor_split(self, device):
        assert self.is_connected
        self.meet(self.link.next("split"), range(self.size()))

    def register_mem_pool(self, pool):
        return f"registered {pool}"

    mem_allocator = "NCCL's allocator"

    def _await_graphs(self):
        while any(self in graph.backends for graph in cuda.graphs):
            time.sleep(0.01)

    def abort(self):
        self.ended_by.append("abort")
        if aborts.together:
            aborts.together.wait()
        self._await_graphs()
        self.link.is_aborted, self.error = True, ErrorType.COMM_ERROR

    def shutdown(self):
        self.ended_by.append("shutdown")
        self._await_graphs()
        for stream in (self.stream, *self.pair_streams.values()):
            stream.synchronize()


class Older(Backend):
    """Connects at the first call, and for a lone send or receive only the two ranks.

    Unless it was connected explicitly, each pair of ranks has a stream of its own for those.
    """

    has_work_when_synchronous = False

    def comm_split_count(self):
        return 0

    def stream_for(self, peer):
        if peer is None or self.bound_device_id is not None:
            return self.stream
        if peer not in self.pair_streams:
            self.pair_streams[peer] = cuda.Stream()
        return self.pair_streams[peer]

    def prepare(self, peer):
        if peer is not None and not self.is_connected:
            self.meet("pair-{}-{}".format(*sorted([self.rank(), peer])), [peer])
        elif not self.is_connected:
            self.eager_connect_single_device(None)


class Rewritten(Backend):
    has_work_when_synchronous = True

    class Options(Options):
        lazy_init = False

    def __init__(self, store, rank, size, options, device_id=None):
        super().__init__(store, rank, size, options)
        self.bound_device_id = device_id
        self.eager_connect_single_device(device_id)

    def eager_connect_single_device(self, device):
        if not self.options.lazy_init:
            self.prepare(None)

    def prepare(self, peer):
        if not self.is_connected:
            super().eager_connect_single_device(None)

    def split(self, store, ranks, options):
        self.perform_nocolor_split(None)
        child = Rewritten(store, ranks.index(self.rank()), len(ranks), options)
        child.prepare(None)
        child.was_split_off = True
        return child


def install(generation):
    cuda.install()
    backend = {"older": Older, "rewritten": Rewritten}[generation]
    ours = {"ProcessGroup": Group, "ProcessGroupNCCL": backend, "is_nccl_available": lambda: True}
    # Torch itself must go on seeing its real ProcessGroup.
    _cuda.dist = _nccl.dist = types.SimpleNamespace(**vars(dist) | ours)
    dist.ProcessGroupNCCL = backend
    dist.Backend.backend_capability["hangless"] = ["cpu", "cuda"]
