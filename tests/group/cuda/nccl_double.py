"""Stands in for both generations of torch's NCCL backend."""

import contextlib
import ctypes
import enum
import os
import sys
import threading
import time
import types
from pathlib import Path

import cuda_double as cuda
import nccl_kernels as kernels
import torch.distributed as dist
from nccl_group import Group

from hangless.compat import _cuda, _libraries, _nccl
from hangless.system._threads import start_thread

backends = []
_getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))


def getenv(name):
    """A variable as C++ sees it."""
    value = _getenv(name.encode())
    return value and value.decode()


def _crash(reason, kind="use after free"):
    print(f"{kind} in NCCL: {reason}", file=sys.stderr, flush=True)
    os.abort()


class aborts:
    together = None
    """A barrier, for aborts that can end only once others have begun."""


class ErrorType(enum.IntEnum):
    SUCCESS = 0
    COMM_ERROR = 2


class Options:
    def __init__(self):
        self.is_high_priority_stream = False
        self.config = types.SimpleNamespace(max_ctas=None, blocking=-(2**31))
        self.split_from = self.split_color = None


class Backend:
    Options = Options

    def __init__(self, store, rank, size, options):
        self.store, self.options = store, options
        self.environment = {name: getenv(name) for name in {*os.environ, *_nccl._WATCHDOG_VARIABLES}}
        self.threads_inside = []
        self.has_transports = False
        self.link, self.stream = kernels.Link(None, rank, size), cuda.Stream()
        self.error, self.ended_by, self.bound_device_id = ErrorType.SUCCESS, [], None
        self.is_connected = self.was_split_off = self.is_locked_by_child = False
        self.pair_streams = {}
        backends.append(self)

    def rank(self):
        return self.link.rank

    def size(self):
        return self.link.size

    def get_error(self):
        return self.error

    def _comm_ptr(self):
        if self.is_locked_by_child:
            _crash("_comm_ptr would wait for a split to end, and hold the GIL meanwhile", "deadlock")
        return id(self) if self.is_connected else 0

    @contextlib.contextmanager
    def entered(self):
        """Marks this thread as being inside NCCL."""
        self.threads_inside.append(threading.get_ident())
        try:
            yield
        finally:
            self.threads_inside.remove(threading.get_ident())

    def connect_transports(self):
        """NCCL leaves this to the first collective, whose thread waits for the other ranks meanwhile."""

        def meet(release):
            with contextlib.suppress(kernels.AbortedError):
                self.link.meet("transports", range(self.size()), can_abort=True)
                self.has_transports = True
            release()

        if not self.has_transports:
            cuda.wait_as_c_would(lambda release: start_thread("double-connect", meet, release))
        if not self.has_transports:
            raise self.Error("NCCL error: internal error")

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
            parent.is_locked_by_child = True
            parent.perform_nocolor_split(device)
            parent.is_locked_by_child = False
            self.was_split_off = True
        if self.rank() == 0:
            self.store.set("ready", "")
        self.store.get("ready")  # It keeps the store's connection busy meanwhile.
        self.meet("connect", range(self.size()))
        self.is_connected = True

    def perform_nocolor_split(self, device):
        assert self.is_connected
        with self.entered():
            self.meet(self.link.next("split"), range(self.size()))

    def register_mem_pool(self, pool):
        return f"registered {pool}"

    mem_allocator = "NCCL's allocator"

    def _is_in_a_graph(self):
        return any(self in graph.backends for graph in list(cuda.graphs))

    def _await_graphs(self):
        while self._is_in_a_graph():
            time.sleep(0.01)

    def revoke(self):
        """`ncclCommRevoke`: it ends the kernels and the waits on the host, and frees nothing."""
        self.ended_by.append("revoke")
        self.link.is_aborted = True

    def abort(self):
        """It ends the kernels, waits for the graphs unless it follows a revoke, and frees the memory."""
        was_revoked = "revoke" in self.ended_by
        self.ended_by.append("abort")
        if self.threads_inside and (self.is_connected or self.pair_streams) and self.options.config.blocking:
            _crash("aborted with a thread inside")
        if was_revoked and self._is_in_a_graph():
            _crash("freed before a graph that refers to it")
        if aborts.together:
            aborts.together.wait()
        self.link.is_aborted, self.error = True, self.error or self.error_after_abort
        self._await_graphs()

    def shutdown(self):
        self.ended_by.append("shutdown")
        self._await_graphs()
        for stream in (self.stream, *self.pair_streams.values()):
            stream.synchronize()


class Older(Backend):
    """Connects at the first call, and for a lone send or receive only the two ranks.

    Unless it was connected explicitly, each pair of ranks has a stream of its own for those.
    """

    Error = dist.DistBackendError
    error_after_abort = ErrorType.SUCCESS
    aborts_in_a_failed_wait = True
    has_work_when_synchronous = False
    hides_cuda_errors = False
    watchdog_interval = 0.1

    def comm_split_count(self):
        return 0

    def stream_for(self, peer):
        if peer is None or self.bound_device_id is not None:
            return self.stream
        if peer not in self.pair_streams:
            self.pair_streams[peer] = cuda.Stream()
        return self.pair_streams[peer]

    def prepare(self, peer):
        if peer is not None and self.bound_device_id is None:
            self.meet("pair-{}-{}".format(*sorted([self.rank(), peer])), [peer])
        elif not self.is_connected:
            self.eager_connect_single_device(None)


class Rewritten(Backend):
    Error = RuntimeError
    error_after_abort = ErrorType.COMM_ERROR
    aborts_in_a_failed_wait = False
    has_work_when_synchronous = True
    hides_cuda_errors = True
    """A handle whose query meets one says only that its call has failed."""
    watchdog_interval = 1.0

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


def _revoke(pointer, flags):
    [backend] = [backend for backend in backends if id(backend) == pointer.value]
    backend.revoke()
    return 0


functions = {"ncclCommRevoke": _revoke, "cudaThreadExchangeStreamCaptureMode": cuda.exchange_capture_mode}
"""What torch's libraries export."""


def install(generation):
    cuda.install()
    _libraries.function = lambda name, may_block: functions.get(name)
    backend = {"older": Older, "rewritten": Rewritten}[generation]
    ours = {"ProcessGroup": Group, "ProcessGroupNCCL": backend, "is_nccl_available": lambda: True}
    # Torch itself must go on seeing its real ProcessGroup.
    _cuda.dist = _nccl.dist = types.SimpleNamespace(**vars(dist) | ours)
    dist.ProcessGroupNCCL = backend
    dist.Backend.backend_capability["hangless"] = ["cpu", "cuda"]
