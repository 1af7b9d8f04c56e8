"""Stands in for the stock process group around an NCCL backend: it enqueues calls, and returns."""

import threading
import time
import types
from collections import deque
from contextlib import nullcontext

import cuda_double as cuda
import nccl_kernels as kernels
import torch
import torch.distributed as dist
from nccl_kernels import fill, memory

_REAL_GROUP = dist.ProcessGroup
calls = []
"""The name of each call that reached a backend."""
gpus_used = []
"""The GPU of each collective that had any elements."""


def _has_hidden_error(backend):
    return backend.hides_cuda_errors and bool(cuda.device.error)


class Outcome:
    """The future of `get_future_result`. The backend's watchdog completes it, and it holds no tensor."""

    def __init__(self, backend, end):
        self._backend, self._end = backend, end

    def done(self):
        was_seen = time.monotonic() > self._end.fired.reached_at + self._backend.watchdog_interval
        return was_seen or bool(self.value())

    def value(self):
        return int(self._backend.get_error() or _has_hidden_error(self._backend))


class Work:
    _has_seen_error = False

    def __init__(self, backend, stream, outputs):
        self._backend, self._outputs, self._end = backend, outputs, cuda.Event()
        self._end.record(stream)

    def wait(self):
        if self._has_seen_error and self._backend.aborts_in_a_failed_wait:
            self._backend.abort()
            raise self._backend.Error("NCCL error: remote process exited or there was a network error")
        cuda.current_stream().wait_event(self._end)
        if cuda.device.runs_host_code or self._backend.environment["TORCH_NCCL_BLOCKING_WAIT"] == "1":
            cuda.current_stream().synchronize()
        return True

    def is_completed(self):
        self._has_seen_error = bool(self._backend.get_error())
        return bool(self._backend.get_error()) or _has_hidden_error(self._backend) or self._end.query()

    def result(self):
        return self._outputs

    def get_future(self):
        future = torch.futures.Future()
        if cuda.device.runs_host_code:
            self.wait()
        future.set_result(self._outputs)
        return future

    def get_future_result(self):
        return Outcome(self._backend, self._end)


def _checked(method):
    """Torch's real bindings judge the arguments first. Their group has no backend, so nothing comes of it."""

    def call(self, *args, **named):
        try:
            getattr(self._real, method.__name__)(*args, **named)
        except RuntimeError as error:
            assert "backend" in str(error).lower(), error
        calls.append(method.__name__)
        title = "nccl:" + method.__name__.replace("allreduce", "all_reduce")
        is_profiled = torch._C._autograd._profiler_enabled()
        with self._backend.entered(), torch.profiler.record_function(title) if is_profiled else nullcontext():
            return method(self, *args, **named)

    return call


def _collective(plan):
    """`plan` gives the shape that must agree, what to contribute, and the outputs' values from all ranks'."""
    count = plan.__code__.co_argcount - 3

    def method(self, *args, **named):
        tensors = [*args[:count], *(named.pop(name) for name in list(named)[: max(0, count - len(args))])]
        opts = next((o for o in (*args, *named.values()) if hasattr(o, "asyncOp")), None)
        loose = [*args[count:], *named.values()]
        op = getattr(opts, "reduceOp", next((o for o in loose if isinstance(o, dist.ReduceOp)), None))
        root = getattr(opts, "rootRank", next((o for o in loose if type(o) is int), 0))
        link, op = self._backend.link, hash(dist.ReduceOp.SUM if op is None else op)
        arrays = [memory(part) if index < 2 else part for index, part in enumerate(tensors)]
        shape, contribution, result = plan(link, op, root, *arrays)
        outputs = tensors[0] if isinstance(tensors[0], list) else [tensors[0]]
        is_async = opts is None or opts.asyncOp
        if plan.__name__.startswith("allreduce") and not arrays[0][0].size:  # NCCL discards it.
            return self._launch(lambda: None, outputs, is_async)
        gpus_used.extend(map(cuda.gpu_of, [output for output in outputs if torch.is_tensor(output)][:1]))
        self._backend.prepare(None)
        self._backend.connect_transports()
        keys = deque()

        def number():
            keys.append(link.next("collective"))

        # Ranks pair their collectives in the order of launch, whether that is a graph's or not.
        graph = cuda.current_stream().graph
        graph.at_launch.append(number) if graph else number()

        def kernel():
            values = result(link.exchange(keys.popleft(), shape, contribution()))
            if values is not None:
                fill(arrays[0], values)

        return self._launch(kernel, outputs, is_async)

    method.__name__ = plan.__name__
    return method


class Group:
    BackendType = _REAL_GROUP.BackendType
    bound_device_id = None

    def __init__(self, store, rank, size):
        self._real, self._batch = _REAL_GROUP(store, rank, size), None
        self._set_group_name = self._set_group_desc = lambda text: None
        self._set_default_backend = self._real._set_default_backend

    def _register_backend(self, device, kind, backend):
        self._backend, backend.bound_device_id = backend, self.bound_device_id

    def _launch(self, kernel, outputs, is_async, peer=None):
        backend, current = self._backend, cuda.current_stream()
        backend.prepare(peer)
        if backend.link.is_aborted:
            raise backend.Error("NCCL communicator was aborted")
        if self._batch is not None:
            self._batch.kernels.append(kernel)
            self._batch.outputs.extend(outputs)
            return None
        arrays = memory(outputs)

        def run():
            try:
                kernel()
            except kernels.AbortedError:
                for array in arrays:
                    array[:] = kernels.GARBAGE

        stream = backend.stream_for(peer) if is_async and not current.graph else current
        if current.graph:
            current.graph.backends.add(backend)
        stream.wait_stream(current)
        stream.enqueue(run)
        work = Work(backend, stream, outputs)
        if cuda.device.runs_host_code and not is_async:
            work.wait()
        return work if is_async or backend.has_work_when_synchronous else None

    def _message(self, tensors, peer, is_send):
        link, batch = self._backend.link, self._batch
        pair = (link.rank, peer) if is_send else (peer, link.rank)
        message = [("message-{}-{}".format(*pair), memory(tensors)[0])]
        sends, receives, outputs = (message, [], []) if is_send else ([], message, tensors)
        if batch is None:
            return self._launch(lambda: link.move(sends, receives), outputs, True, peer)
        batch.sends += sends
        batch.receives += receives
        return self._launch(lambda: None, outputs, True)

    @_checked
    def send(self, tensors, peer, tag):
        return self._message(tensors, peer, True)

    @_checked
    def recv(self, tensors, peer, tag):
        return self._message(tensors, peer, False)

    @_checked
    def _start_coalescing(self, device):
        self._batch = types.SimpleNamespace(
            kernels=[], outputs=[], sends=[], receives=[], thread=threading.get_ident()
        )

    @_checked
    def _end_coalescing(self, device):
        batch, self._batch = self._batch, None
        assert batch.thread == threading.get_ident(), "NCCL's groups belong to one thread"

        def kernel():
            self._backend.link.move(batch.sends, batch.receives)
            for each in batch.kernels:
                each()

        return self._launch(kernel, batch.outputs, True)


for _plan, _names in kernels.PLANS.items():
    for _name in _names:
        _plan.__name__ = _name
        setattr(Group, _name, _checked(_collective(_plan)))
