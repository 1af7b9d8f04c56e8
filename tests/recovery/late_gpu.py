"""Stands in for a GPU whose work runs as late as CUDA allows, and in an order that the test chooses.

The double in `tests/group/cuda/` runs its streams on threads, so a missing wait would show only by chance.
Here nothing runs until the host asks about an event, and then the side stream comes last, or first.
"""

import contextlib
from collections import deque
from types import SimpleNamespace

import torch

from hangless.compat import _devices

GPU = torch.device("cuda", 0)
SECONDS_PER_BYTE = 1e-6
"""Of a copy to the host. Other work takes no time, unless a test says so."""
_GARBAGE = 99
_IN_PLACE = {"add_", "mul_", "copy_"}
_WITH_RESULT = {"cat", "sum", "to", "clone", "flip"}


class OnGpu(torch.Tensor):
    """A CPU tensor that poses as a CUDA one. Work on it is queued on the current stream."""

    gpu = None
    is_cuda = True
    device = GPU

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__

        def run():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)

        if name == "_foreach_copy_":
            for place, source in zip(*args[:2], strict=True):
                cls.gpu.copy_to_host(place, source)
            return None
        if name in _IN_PLACE or "out" in kwargs:
            cls.gpu.current.queue(run)
            return kwargs.get("out", args[0])
        if name in _WITH_RESULT:
            result = torch.full_like(run().as_subclass(torch.Tensor), _GARBAGE)
            cls.gpu.current.queue(lambda: result.copy_(run().as_subclass(torch.Tensor)))
            return result if name == "to" else result.as_subclass(cls)
        return super().__torch_function__(function, types, args, kwargs)


class Event:
    def __init__(self, gpu):
        self._gpu = gpu
        self.time = None

    def record(self, stream):
        stream.queue(lambda: setattr(self, "time", stream.time))

    def query(self):
        self._gpu.run()
        return self.time is not None

    def elapsed_time(self, other):
        return (other.time - self.time) * 1000


class Stream:
    device = GPU

    def __init__(self, gpu):
        self._gpu = gpu
        self._work = deque()
        self.time = 0.0
        self.bytes_to_host = 0
        gpu.streams.append(self)

    def queue(self, function=lambda: None, seconds=0.0, after=None):
        self._work.append((function, seconds, after))

    def wait_event(self, event):
        assert not self._gpu.is_capturing, "a capture cannot wait for work outside it"
        self.queue(after=event)

    def wait_stream(self, other):
        event = Event(self._gpu)
        event.record(other)
        self.wait_event(event)

    def run_one(self):
        """Returns False if it has no work, or has to wait."""
        if not self._work or ((after := self._work[0][2]) and after.time is None):
            return False
        function, seconds, _ = self._work.popleft()
        self.time = max(self.time, after.time if after else 0.0) + seconds
        function()
        return True


class LateGpu:
    """Replaces the parts of `torch.cuda` that snapshots use."""

    def __init__(self, monkeypatch):
        self.streams = []
        self.default = self.current = Stream(self)
        self.prefers_newest = False
        """Of the streams that can run, the newest does. Otherwise it is the oldest."""
        self.is_stuck = False
        self.is_capturing = False
        self.refuses_pinning = False
        self.full_streams = []
        """Those on which an allocation fails."""
        self.pinned = {}
        self.last_error = None
        runtime = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        replacements = {
            "Event": lambda enable_timing: Event(self),
            "Stream": lambda device=None: Stream(self),
            "stream": self._on_stream,
            "current_stream": lambda device=None: self.current,
            "current_device": lambda: 0,
            "device": lambda device: contextlib.nullcontext(),
            "cudart": lambda: runtime,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: self.is_capturing,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        for name in ("zeros", "ones"):
            monkeypatch.setattr(torch, name, self._factory(getattr(torch, name)))
        monkeypatch.setattr(_devices, "has_context", lambda index: True)
        monkeypatch.setattr(OnGpu, "gpu", self)

    def run(self):
        """Runs all that can run."""
        order = self.streams[::-1] if self.prefers_newest else self.streams
        while not self.is_stuck and any(stream.run_one() for stream in order):
            pass

    def copy_to_host(self, place, source):
        self.current.bytes_to_host += place.nbytes
        plain = source.as_subclass(torch.Tensor)
        self.current.queue(lambda: place.copy_(plain), place.nbytes * SECONDS_PER_BYTE)
        if not any(begin <= place.data_ptr() < begin + size for begin, size in self.pinned.items()):
            self.run()  # CUDA makes the host wait for a copy to memory that is not pinned.

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def _factory(self, original):
        def make(*args, device=None, **named):
            if device != GPU:
                return original(*args, device=device, **named)
            if self.current in self.full_streams:
                raise torch.OutOfMemoryError("CUDA out of memory")
            error, self.last_error = self.last_error, None
            if error:
                raise RuntimeError(error)
            return original(*args, **named).as_subclass(OnGpu)

        return make

    def _register(self, address, size, flags):
        if self.refuses_pinning:
            self.last_error = "CUDA error: invalid argument"
            return 1
        self.pinned[address] = size
        return 0

    def _unregister(self, address):
        assert not self.is_stuck, "this call would wait for the GPU"
        del self.pinned[address]
        return 0
