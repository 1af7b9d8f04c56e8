"""A stand-in for the Flight Recorder of each NCCL backend. A scenario says what the GPU has done.

It gives every stock Gloo group of a watched rank a CUDA part. No data moves, and no call blocks. It follows
torch's `ProcessGroupNCCL.cpp` and `FlightRecorderHook.cpp`; tests/gpu has the main scenarios on real NCCL.
"""

import contextlib
import json
import os
import pickle
import threading
import time
import traceback
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from jobs import LONG

from hangless.compat import _recorder
from hangless.record import _layout as layout
from hangless.watch._wrappers import GROUPS

OLDER = "older"
TIMED = "older with timing"
NEWER = "nccl2"


class _Graph:
    """Stands for a `CUDAGraph`, which a build without CUDA cannot make."""


@dataclass
class _Group:
    id: int
    collectives: int = 0
    messages: int = 0
    ops: int = 0
    status: dict = field(default_factory=lambda: dict.fromkeys(("enqueued", "started", "completed"), -1))


@dataclass
class Call:
    """What torch calls a work."""

    entries: tuple
    group: _Group
    number: int
    """What the group's counters show for it."""


class NcclRecorder(_recorder.Recorder):
    """Make it before the first group. The watchdog takes as long to see a call's end as it ever does."""

    has_cheap_lines = True

    def __init__(self, backend):
        self.is_hook = backend == NEWER
        self.is_on_streams = True
        self.name = "nccl2" if self.is_hook else "nccl"
        self.timeout = LONG
        self.lag = 1.0 if self.is_hook else 0.1
        self._groups = {}
        self._entries = []
        self._unseen = []
        self._is_capturing = False
        self._lock = threading.RLock()
        if backend == TIMED:
            os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
        names, named = _recorder.backend_names, _recorder.recorder_named
        _recorder.backend_names = lambda group: names(group) | {"cuda": self.name}
        _recorder.recorder_named = lambda name: self if name == self.name else named(name)
        _recorder.share_one_count = lambda recorders: False
        torch.cuda.CUDAGraph.capture_begin = torch.cuda.CUDAGraph.capture_end = lambda graph: None

    # What the host does

    def all_reduce(self, elements=1024, group=None):
        return self.collective("all_reduce", [elements], [elements], group)

    def barrier(self, group=None):
        if self.is_hook:
            return self.collective("barrier", [], [], group)
        return self.collective("all_reduce_barrier", [1], [1], group)

    def collective(self, name, inputs, outputs, group=None):
        """`inputs` and `outputs` have the number of elements in each tensor."""
        with self._locked(group) as (group, state):
            state.collectives += 1
            state.ops += 1
            if self._is_capturing:
                return None
            return self._enqueue(state, self._record(group, name, inputs, outputs))

    def uneven_all_gather(self, sizes):
        if self.is_hook:
            return self.collective("all_gather", [sizes[dist.get_rank()]], sizes)
        with self._locked(None) as (group, state):
            state.collectives += 1
            for size in sizes:
                state.ops += 1
                self._record(group, "_broadcast_oop", [size], [size])
            return self._enqueue(state, self._record(group, "ALLGATHER_coalesced", [], []))

    def send(self, peer, group=None):
        return self._messages([("send", peer)], group, is_batch=False)

    def recv(self, peer, group=None):
        return self._messages([("recv", peer)], group, is_batch=False)

    def batch(self, *messages, group=None):
        """Each message is "send" or "recv", with the peer's rank in the group."""
        return self._messages(messages, group, is_batch=True)

    def _messages(self, messages, group, is_batch):
        if self.is_hook and self._is_capturing:
            return None
        with self._locked(group) as (group, state):
            state.messages += not self.is_hook
            for kind, peer in messages:
                state.messages += self.is_hook
                state.ops += 1
                # As the wrappers of `send` and `recv` do, which no call of the stand-in goes through.
                GROUPS[group].nccl_messages[layout.SEND if kind == "send" else layout.RECV, peer] += 1
                name = f"{kind} {group.rank()}{'->' if kind == 'send' else '<-'}{peer}"
                entry = self._record(group, name, [8], [8], is_p2p=True)
            if self.is_hook:  # In torch 2.16 the members of a batch end with it.
                return self._enqueue(state, *self._entries[-len(messages) :])
            if is_batch:
                entry = self._record(group, "coalesced", [], [], is_p2p=True)
            return self._enqueue(state, entry)

    def connect_for_all_reduce(self):
        """NCCL blocks the host until the peers connect. The older backend has not yet counted the call."""
        with self._locked(None) as (group, state):
            state.collectives += 1
            state.ops += 1
            self._record(group, "all_reduce", [1024], [1024])
        time.sleep(LONG)

    @contextlib.contextmanager
    def capture(self):
        """The calls in the block go into a CUDA graph, and do not run."""
        graph = _Graph()
        torch.cuda.CUDAGraph.capture_begin(graph)
        self._is_capturing = True
        yield
        self._is_capturing = False
        torch.cuda.CUDAGraph.capture_end(graph)

    @contextlib.contextmanager
    def _locked(self, group):
        group = group or dist.group.WORLD
        with self._lock:
            yield group, self._groups.setdefault(group.group_name, _Group(len(self._groups)))

    def _record(self, group, name, inputs, outputs, is_p2p=False):
        state = self._groups[group.group_name]
        stack = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        entry = {
            "record_id": len(self._entries),
            "pg_id": state.id,
            "process_group": (group.group_name, group.group_desc),
            "thread_id": str(threading.get_ident()),
            "collective_seq_id": state.collectives,
            "p2p_seq_id": state.messages,
            "op_id": state.ops - self.is_hook,
            "profiling_name": f"{self.name}:{name}",
            "time_created_ns": time.time_ns(),
            "input_sizes": [[size] for size in inputs],
            "input_dtypes": ["Float"] * len(inputs),
            "output_sizes": [[size] for size in outputs],
            "output_dtypes": ["Float"] * len(outputs),
            "state": "scheduled",
            "retired": False,
            "timeout_ms": int(self.timeout * 1000),
            "is_p2p": is_p2p,
            "frames": [{"name": f.name, "filename": f.filename, "line": f.lineno} for f in reversed(stack)],
        }
        self._entries.append(entry)
        return entry

    def _enqueue(self, state, *entries):
        if self._is_capturing:
            return None
        entry = entries[-1]
        number = entry["op_id" if self.is_hook else "p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
        state.status["enqueued"] = number
        return Call(entries, state, number)

    # What the GPU does

    def start(self, call):
        """The stream reaches the call."""
        if call and self.shows_starts:
            with self._lock:
                call.entries[-1]["state"] = "started"
                call.group.status["started"] = call.number
        return call

    def complete(self, call):
        if self.start(call):
            with self._lock:
                if not self.is_hook:  # A dump asks the GPU itself.
                    call.entries[-1]["state"] = "completed"
                self._unseen.append((time.monotonic() + self.lag, call))

    def run_watchdog(self, now=float("inf")):
        """Retires the calls whose end the watchdog has seen by then."""
        with self._lock:
            while self._unseen and self._unseen[0][0] <= now:
                _, call = self._unseen.pop(0)
                for entry in call.entries:
                    entry.update(state="completed", retired=True)
                call.group.status["completed"] = call.number

    # What hangless reads

    def _dump(self, entries):
        self.run_watchdog(time.monotonic())
        status = {
            str(group.id): {f"last_{word}_collective": str(number) for word, number in group.status.items()}
            for group in self._groups.values()
            if any(entry["pg_id"] == group.id for entry in self._entries)
        }
        entries = list(entries)
        dump = {"version": "2.10", "pg_config": {}, "pg_status": status}
        return dump | ({"entries": entries} if entries else {})

    def counters(self):
        with self._lock:
            return json.dumps(self._dump(())).encode()

    def entries(self):
        with self._lock:
            bare = ({key: value for key, value in e.items() if key != "frames"} for e in self._entries)
            return json.dumps(self._dump(bare)).encode()

    def entries_with_lines(self):
        with self._lock:
            return pickle.dumps(self._dump(e for e in self._entries if e["state"] != "completed"), protocol=2)
