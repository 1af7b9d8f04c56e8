"""What the double's calls do on a stream. Ranks pass their data through files."""

import functools
import os
import pickle
import time
from collections import Counter

import numpy as np
from torch.distributed import ReduceOp

GARBAGE = 77
_REDUCTIONS = {
    hash(ReduceOp.SUM): np.add,
    hash(ReduceOp.PRODUCT): np.multiply,
    hash(ReduceOp.MIN): np.minimum,
    hash(ReduceOp.MAX): np.maximum,
}


class AbortedError(Exception):
    pass


def memory(tensors):
    """Arrays on the tensors' own memory, since a daemon thread must not be inside torch at exit."""
    if isinstance(tensors, list | tuple):
        return [array for part in tensors for array in memory(part)]
    if not tensors.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return [tensors.detach().numpy().reshape(-1)]


def joined(arrays):
    return np.concatenate(arrays)


def fill(arrays, values):
    at = 0
    for array in arrays:
        array[:] = values[at : at + array.size]
        at += array.size


def reduced(op, parts):
    """Each rank applies its own op, so a difference there goes unnoticed."""
    if op == hash(ReduceOp.AVG):
        return sum(parts) / len(parts)
    return functools.reduce(_REDUCTIONS[op], parts)


class Link:
    def __init__(self, folder, rank, size):
        self.folder, self.rank, self.size = folder, rank, size
        self.is_aborted = self.is_cut = False
        self._numbers = Counter()

    def next(self, what):
        self._numbers[what] += 1
        return f"{what}-{self._numbers[what]}"

    def post(self, key, value):
        if not self.is_cut and not self.is_aborted:
            path = self.folder / key
            path.with_suffix(".new").write_bytes(pickle.dumps(value))
            os.rename(path.with_suffix(".new"), path)

    def _until(self, condition, can_abort=True):
        nap = 0.0005
        while not (can_abort and self.is_aborted):
            if condition():
                return
            time.sleep(nap := min(1.5 * nap, 0.01))
        raise AbortedError

    def read(self, key, can_abort=True):
        self._until((self.folder / key).exists, can_abort)
        return pickle.loads((self.folder / key).read_bytes())

    def meet(self, what, ranks, can_abort=False):
        """On the host. An abort is of no help while a communicator is being made."""
        self.post(f"{what}-{self.rank}", None)
        for rank in ranks:
            self.read(f"{what}-{rank}", can_abort)

    def exchange(self, key, shape, value):
        """All ranks' values. It never returns if their shapes differ."""
        self.post(f"{key}-{self.rank}", (shape, value))
        posts = [self.read(f"{key}-{rank}") for rank in range(self.size)]
        self.hang_unless(all(theirs == shape for theirs, _ in posts))
        return [value for _, value in posts]

    def hang_unless(self, is_sound):
        self._until(lambda: is_sound)

    def move(self, sends, receives):
        """A send ends only once it has been received. Each is a direction with an array."""
        # Numbered as they run, since a graph runs them again.
        sends, receives = ([(self.next(way), array) for way, array in each] for each in (sends, receives))
        for key, array in sends:
            self.post(key, array)
        for key, array in receives:
            values = self.read(key)
            self.hang_unless(values.nbytes == array.nbytes)
            array[:] = values
            self.post(f"{key}-taken", None)
        for key, _ in sends:
            self.read(f"{key}-taken")


def _size(arrays):
    return sum(array.size for array in arrays)


def _all_reduce(link, op, root, tensors):
    return ("all_reduce", _size(tensors)), lambda: joined(tensors), lambda parts: reduced(op, parts)


def _reduce(link, op, root, tensors):
    shape = "reduce", root, _size(tensors)
    return shape, lambda: joined(tensors), lambda parts: reduced(op, parts) if link.rank == root else None


def _broadcast(link, op, root, tensors):
    return ("broadcast", root, _size(tensors)), lambda: joined(tensors), lambda parts: parts[root]


def _all_gather(link, op, root, outputs, inputs):
    return ("all_gather", _size(outputs)), lambda: joined(inputs), joined


def _all_gather_into(link, op, root, outputs, inputs):
    if _size(outputs) != link.size * _size(inputs):
        raise ValueError("output tensor size must be equal to world_size times input tensor size")

    def result(parts):
        return joined([part[index] for index in range(len(inputs)) for part in parts])

    return ("all_gather", _size(outputs)), lambda: inputs, result


def _reduce_scatter(link, op, root, outputs, inputs):
    shape = "reduce_scatter", _size(inputs)
    return shape, lambda: inputs, lambda parts: reduced(op, [part[link.rank] for part in parts])


def _reduce_scatter_from(link, op, root, outputs, inputs):
    def own(part):
        return joined([np.split(array, link.size)[link.rank] for array in part])

    return ("reduce_scatter", _size(inputs)), lambda: inputs, lambda parts: reduced(op, [*map(own, parts)])


def _gather(link, op, root, outputs, inputs):
    return ("gather", root, _size(inputs)), lambda: joined(inputs), joined


def _scatter(link, op, root, outputs, inputs):
    return ("scatter", root, _size(outputs)), lambda: inputs, lambda parts: parts[root][link.rank]


def _all_to_all(link, op, root, outputs, inputs):
    def result(parts):
        values = joined([part[link.rank] for part in parts])
        link.hang_unless(values.size == _size(outputs))
        return values

    return "all_to_all", lambda: inputs, result


def _all_to_all_single(link, op, root, outputs, inputs, output_splits, input_splits):
    cuts = np.cumsum(input_splits)[:-1] if input_splits else link.size
    return _all_to_all(link, op, root, outputs, np.split(inputs[0], cuts))


PLANS = {
    _all_reduce: ("allreduce", "allreduce_coalesced"),
    _reduce: ("reduce",),
    _broadcast: ("broadcast",),
    _all_gather: ("allgather",),
    _all_gather_into: ("_allgather_base", "allgather_into_tensor_coalesced"),
    _reduce_scatter: ("reduce_scatter",),
    _reduce_scatter_from: ("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    _gather: ("gather", "gather_into_tensor"),
    _scatter: ("scatter",),
    _all_to_all: ("alltoall",),
    _all_to_all_single: ("alltoall_base",),
}
