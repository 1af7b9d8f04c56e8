"""Stands in for a GPU: streams are threads, kernels are functions, and marked CPU tensors are on it."""

import atexit
import contextlib
import copy
import itertools
import os
import signal
import threading
import time
import weakref
from collections import Counter
from queue import SimpleQueue

import torch
import torch.cuda.nccl

from hangless.compat import _cuda
from hangless.system._threads import start_thread

CYCLES_PER_SECOND = 1e9
GLOBAL_MODE, RELAXED_MODE = 0, 2
"""Of a thread. In the first, which is the default, a query from it ruins any thread's capture."""
counts = Counter()
"""Of what must not happen on a healthy path."""
graphs = weakref.WeakSet()
_streams = []
_addresses = itertools.count(0x5000, 0x10)
_local = threading.local()
_freeing = threading.Lock()
_never_freed = []
"""Empty until the process begins to exit."""


class device:
    runs_host_code = False
    """For torch's C++, which knows nothing of these streams: all tensors count, and ordering waits."""
    count = 1
    """How many GPUs there are. They share their streams."""
    error = None
    """The text of a fault in a kernel. From then on no kernel runs, and every call of CUDA raises it."""


def fail_in_a_kernel(text):
    """Enqueues a kernel that breaks the context for good, as an illegal access or a failed assert does."""

    def fail():
        device.error = text

    current_stream().enqueue(fail)


def _check_context():
    if device.error:
        raise torch.AcceleratorError(f"CUDA error: {device.error}")


def wait_as_c_would(hand_over):
    """Gives `hand_over` a function, and waits for its call. It runs no Python, so it takes no exception."""
    gate = threading.Lock()
    gate.acquire()
    hand_over(gate.release)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        gate.acquire()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Stream:
    def __init__(self, *_, **__):
        self.cuda_stream, self.device = next(_addresses), torch.device("cuda", 0)
        self.graph = None
        self._kernels = SimpleQueue()
        _streams.append(self)
        # A real stream is no thread and breaks no deadlock, so this one is started as a helper of hangless.
        thread = start_thread("double-stream", self._run_kernels)
        thread.name = "double-stream"  # Tests look for threads that hangless has left behind by their name.

    def _run_kernels(self):
        while True:
            kernel = self._kernels.get()
            self._run(kernel)
            with _freeing:  # This may free a tensor, and to be in torch while Python exits is a crash.
                if _never_freed:
                    _never_freed.append(kernel)
                del kernel

    @staticmethod
    def _run(kernel):
        is_wait_of_the_host = getattr(kernel, "__name__", "") == "release"
        if not device.error or is_wait_of_the_host:
            kernel()

    def enqueue(self, kernel):
        _check_context()
        self.graph.kernels.append(kernel) if self.graph else self._kernels.put(kernel)

    def wait_event(self, event):
        self.enqueue(event.fired.wait)

    def wait_stream(self, stream):
        event = Event()
        event.record(stream)
        self.wait_event(event)

    def synchronize(self):
        counts["synchronizations"] += 1
        wait_as_c_would(self.enqueue)
        _check_context()


class _Moment(threading.Event):
    """The point in a stream at which an event was recorded."""

    graph = None
    reached_at = float("inf")

    def reach(self):
        self.reached_at = time.monotonic()
        self.set()


class Event:
    def __init__(self):
        self.fired = _Moment()
        self.fired.set()

    def record(self, stream=None):
        stream = stream or current_stream()
        if vars(self).setdefault("device", stream.device) != stream.device:
            raise RuntimeError("Event device does not match recording stream's device")
        self.fired = _Moment()
        self.fired.graph = stream.graph and weakref.ref(stream.graph)
        stream.enqueue(self.fired.reach)

    def query(self):
        _check_context()
        under_way = [stream.graph for stream in _streams if stream.graph]
        is_forbidden = under_way and getattr(_local, "capture_mode", GLOBAL_MODE) != RELAXED_MODE
        if is_forbidden or self.fired.graph:
            for graph in under_way:
                graph.is_spoiled = True
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
        return self.fired.is_set()


def exchange_capture_mode(reference):
    """`cudaThreadExchangeStreamCaptureMode`, as ctypes would call it."""
    mode = reference._obj
    mode.value, _local.capture_mode = getattr(_local, "capture_mode", GLOBAL_MODE), mode.value
    return 0


class RawGraph:
    """A graph that is made through CUDA's own API, as CuPy or TensorRT would."""

    def __init__(self):
        self.reset()
        graphs.add(self)

    def begin(self):
        current_stream().graph = self

    def end(self):
        current_stream().graph = None
        if self.is_spoiled:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def launch(self):
        for callback in self.at_launch:
            callback()
        for kernel in self.kernels:
            current_stream().enqueue(kernel)

    def reset(self):
        self.kernels, self.at_launch, self.backends, self.is_spoiled = [], [], set(), False


class CUDAGraph(RawGraph):
    capture_begin, capture_end, replay = RawGraph.begin, RawGraph.end, RawGraph.launch


def _current_device():
    return getattr(_local, "device", 0)


def _set_device(gpu):
    _local.device = torch.device("cuda", gpu).index if isinstance(gpu, int) else gpu.index


@contextlib.contextmanager
def _device(gpu):
    before = _current_device()
    _set_device(gpu)
    try:
        yield
    finally:
        _set_device(before)


def current_stream(device=None):
    stream = getattr(_local, "stream", None) or _streams[0]
    if isinstance(device, int) and device > 0:
        stream = copy.copy(stream)  # It has the same queue of kernels.
        stream.device = torch.device("cuda", device)
    return stream


@contextlib.contextmanager
def _stream(stream):
    before, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = before


@contextlib.contextmanager
def _graph(graph):
    with _stream(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def _synchronize(device=None):
    for stream in list(_streams):
        stream.synchronize()


def _sleep(cycles):
    current_stream().enqueue(lambda: time.sleep(cycles / CYCLES_PER_SECOND))


def _is_cuda(tensor):
    return device.runs_host_code or _is_marked(tensor)


def _is_marked(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_the_double")


def gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "is_on_the_double", 0)


def _placing(make):
    def place(*args, device=None, **named):
        tensor = make(*args, **named)
        if device is not None and torch.device(device).type == "cuda":
            index = torch.device(device).index
            tensor.untyped_storage().is_on_the_double = _current_device() if index is None else index
        return tensor

    return place


def _reading(read):
    def read_when_ready(tensor):
        if _is_cuda(tensor):
            current_stream().synchronize()
        return read(tensor)

    return read_when_ready


def _stop_freeing():
    with _freeing:
        _never_freed.append(None)


def install():
    atexit.register(_stop_freeing)
    os.register_at_fork(after_in_child=_freeing._at_fork_reinit)
    Stream()
    cuda, accelerator, gpu = torch.cuda, torch.accelerator, torch.device("cuda")
    cuda.Stream, cuda.Event, cuda.CUDAGraph = Stream, Event, CUDAGraph
    cuda.stream, cuda.graph, cuda.current_stream = _stream, _graph, current_stream
    cuda.synchronize, cuda._sleep = _synchronize, _sleep
    cuda.get_device_capability = lambda device: (9, 0)
    cuda.device_count = accelerator.device_count = lambda: device.count
    cuda.current_device, cuda.set_device, cuda.device = _current_device, _set_device, _device
    cuda.is_current_stream_capturing = lambda: bool(current_stream().graph)
    _cuda.is_capturing = cuda.is_current_stream_capturing
    _cuda.current_stream_address = lambda device: current_stream().cuda_stream
    cuda.nccl.version = lambda: (2, 28, 0)
    torch._C._get_accelerator = accelerator.current_accelerator = lambda **_: gpu
    torch.tensor, torch.zeros = _placing(torch.tensor), _placing(torch.zeros)
    tensor = torch.Tensor
    tensor.is_cuda = property(_is_cuda)
    tensor.get_device = lambda tensor: gpu_of(tensor) if _is_cuda(tensor) else -1
    tensor.device = property(lambda t: torch.device(f"cuda:{gpu_of(t)}" if _is_marked(t) else "cpu"))
    tensor.item, tensor.tolist = _reading(tensor.item), _reading(tensor.tolist)
