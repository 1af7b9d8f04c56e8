"""Hands calls on CUDA tensors to NCCL as they came, with a record. All others go to the CPU's engine."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from hangless.c10d import _cuda_metadata as facts
from hangless.c10d._arguments import bad, rank_in
from hangless.c10d._collectives import ASYNC, FINISHED, Collectives, Handed, options_of
from hangless.compat import _cuda
from hangless.compat._runtime import hide_from_compiler
from hangless.compat._world import OPTION_TYPES
from hangless.engines.multihost._headers import balance_of
from hangless.engines.multihost._plans import PAIRWISE
from hangless.engines.nccl._polling import CudaCallInfo, StreamCall
from hangless.group._waiting import wait_on_host
from hangless.group.cuda._group import CudaGroup
from hangless.group.cuda._work import StreamWork
from hangless.record import _layout as layout

if TYPE_CHECKING:
    from hangless._native import CallOptions

_DONE = Handed(FINISHED)
_TENSOR_NAMES = (
    *("output", "outputs", "output_tensor", "output_tensors", "output_lists", "outputTensor"),
    *("tensor", "tensors", "input", "inputs", "input_tensor", "input_tensors", "input_list", "inputTensor"),
    *("output_split_sizes", "input_split_sizes"),
)
"""What torch calls the arguments before the options, in the order in which they come."""


def _gpu_of(tensors: Any) -> int | None:
    """The device of the first tensor in there, if that is a GPU."""
    while isinstance(tensors, (list, tuple)):
        if not tensors:
            return None
        first = tensors[0]
        tensors = first or tensors[1:] if type(first) is list else first
    return tensors.get_device() if isinstance(tensors, Tensor) and tensors.is_cuda else None


def _routed(name: str, call: str, describe: Callable[..., CudaCallInfo]) -> Any:
    on_cpu, count = getattr(Collectives, name), len(inspect.signature(describe).parameters) - 3
    is_rooted = describe in (facts.reduce, facts.broadcast, facts.gather, facts.scatter)

    def method(self: CudaCalls, *args: Any, **named: Any) -> Any:
        given = args[:count]
        if len(given) < count:
            given += tuple([named[key] for key in _TENSOR_NAMES if key in named])
        first = given[0] if given else None
        if type(first) is list and first:
            first = first[0]
        # The usual forms are told apart here, since each call of a function shows in the cost.
        device = first.get_device() if type(first) is Tensor and first.is_cuda else _gpu_of(given)
        if device is None:
            return on_cpu(self, *args, **named)
        opts: Any = named.get("opts") if named else args[-1]
        group = self._group
        if type(opts) not in OPTION_TYPES:
            others = {key: value for key, value in named.items() if key not in _TENSOR_NAMES}
            rest = args[count:] or (None,)
            opts = options_of(call, rest[0], rest[1:], others)
        if is_rooted:
            rank_in(call, "root", opts.rootRank, group.size)
        described = describe(group.size, group.rank, opts, *given)
        return self._run(call, opts, (), self._start, device, described, methodcaller(name, *args, **named))

    method.__name__ = name
    return method


class CudaCalls(Collectives):
    _batch: list[tuple[StreamCall, Callable[[Any], Any]]] | None = None
    _batch_device = 0

    @property
    def _gpu(self) -> CudaGroup:
        assert self._group.cuda
        return self._group.cuda

    options = property(lambda self: self._gpu.nccl_options())

    def _start(
        self, how: CallOptions, device: int, described: CudaCallInfo, run: Callable[[Any], Any]
    ) -> Handed:
        gpu = self._group.cuda
        assert gpu
        supervised = gpu.supervised
        if supervised.verdict or supervised.departure or gpu.context.forked:
            raise gpu.supervised.error()
        blocking, site, _, timeout = how
        call = StreamCall(gpu.comm, described, site, timeout)
        if self._batch is not None:
            self._batch.append((call, run))
            return _DONE
        if _cuda.is_capturing():  # It runs at each replay, unseen.
            return Handed(run(gpu.communicator.get().group) or FINISHED)
        work = self._launch(gpu, [call], device, blocking, run)
        return _DONE if blocking else Handed(work)

    def _launch(
        self, gpu: CudaGroup, calls: list[StreamCall], device: int, blocking: bool, run: Callable[[Any], Any]
    ) -> StreamWork | None:
        work = gpu.comm.launch(
            calls, device, blocking, run, self._compare_first if gpu.settings.strict else None
        )
        if calls[-1].state == layout.FAILED:
            raise gpu.supervised.error()
        if gpu.context.had_verdict:
            gpu.async_errors.start_afresh()
        if not blocking:
            return StreamWork(gpu, calls, work)
        if gpu.blocking_wait or calls[-1].kind == layout.BARRIER:
            wait_on_host(gpu.supervised, calls[-1], None)
        return None

    def _compare_first(self, call: StreamCall) -> bool:
        """Whether all ranks are about to launch the same. They tell each other through the CPU's engine."""
        group = self._group
        balance = balance_of(group.rank, *call.sizes()) if call.kind in PAIRWISE else 0
        own = torch.tensor([call.described.agreed, balance - (balance >> 63 << 64)], device="cpu")
        everyone = own.new_empty(group.size, 2)
        how = True, call.site, 0, call.timeout
        if group.engine.all_gather_into(how, [everyone], [own]).state != layout.DONE:
            raise group.error()
        return bool(everyone[:, 0].eq(own[0]).all()) and not everyone[:, 1].sum()

    def _start_coalescing(self, device: object = None) -> None:
        if not isinstance(device, torch.device) or device.type != "cuda":
            return super()._start_coalescing(device)
        self._batch = []
        self._batch_device = _cuda.current_device() if device.index is None else device.index
        return None

    def _end_coalescing(self, device: object = None) -> Any:
        """All is launched here, so that NCCL's group is begun and ended on one thread."""
        batch, self._batch, index = self._batch, None, self._batch_device
        if batch is None:
            return super()._end_coalescing(device)

        def run(nccl: Any) -> Any:
            nccl._start_coalescing(torch.device("cuda", index))
            try:
                batch[0][1](nccl)
                try:
                    for _, launch in batch[1:]:
                        launch(nccl)
                except Exception as error:  # The others go ahead, so it cannot be taken back.
                    raise dist.DistBackendError(f"NCCL refused a part of a batch: {error}") from error
            finally:
                work = nccl._end_coalescing(torch.device("cuda", index))
            return work

        if not batch:
            return FINISHED
        if _cuda.is_capturing():
            return run(self._gpu.communicator.get().group)
        try:
            return self._launch(self._gpu, [call for call, _ in batch], index, False, run)
        except BaseException as error:
            self._group.on_exception(error)
            raise

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    def barrier(self, opts: Any = None, *more: Any, **named: Any) -> Any:
        device = getattr(opts, "device", None)
        if device is None or device.type != "cuda":
            return super().barrier(opts, *more, **named)
        index = _cuda.current_device() if device.index is None else device.index
        # NCCL's own barrier would wait for the device where nothing can interrupt it.
        reduction = dist.AllreduceOptions()
        reduction.asyncOp = opts.asyncOp

        def run(nccl: Any) -> Any:
            return nccl.allreduce([_cuda.token(index)], reduction)

        return self._run("barrier", opts, (), self._start, index, facts.BARRIER, run)

    def _message(
        self, call: str, kind: int, tensors: Sequence[Tensor], peer: int, tag: int, device: int
    ) -> Any:
        described = facts.message(kind, tensors, rank_in(call, "peer", peer, self._group.size))
        return self._run(
            call, ASYNC, (), self._start, device, described, methodcaller(call, tensors, peer, tag)
        )

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:
        if (device := _gpu_of(tensors)) is None:
            return super().send(tensors, dstRank, tag)
        return self._message("send", layout.SEND, tensors, dstRank, tag, device)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:
        if (device := _gpu_of(tensors)) is None:
            return super().recv(tensors, srcRank, tag)
        return self._message("recv", layout.RECV, tensors, srcRank, tag, device)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        if _gpu_of(tensors) is not None:
            raise bad("recv", "NCCL cannot receive from any source; pass src, or a CPU tensor")
        return super().recv_anysource(tensors, tag)

    allreduce = allreduce_sparse = _routed("allreduce", "all_reduce", facts.all_reduce)
    allreduce_coalesced = _routed("allreduce_coalesced", "all_reduce", facts.all_reduce)
    reduce = _routed("reduce", "reduce", facts.reduce)
    broadcast = _routed("broadcast", "broadcast", facts.broadcast)
    allgather = _routed("allgather", "all_gather", facts.all_gather)
    allgather_coalesced = _routed("allgather_coalesced", "all_gather", facts.all_gather)
    all_gather_single = _allgather_base = _routed("_allgather_base", "all_gather", facts.all_gather)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _routed(
        "allgather_into_tensor_coalesced", "all_gather", facts.all_gather
    )
    reduce_scatter = _routed("reduce_scatter", "reduce_scatter", facts.reduce_scatter)
    reduce_scatter_single = _reduce_scatter_base = _routed(
        "_reduce_scatter_base", "reduce_scatter", facts.reduce_scatter
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _routed(
        "reduce_scatter_tensor_coalesced", "reduce_scatter", facts.reduce_scatter
    )
    gather = _routed("gather", "gather", facts.gather)
    gather_single = gather_into_tensor = _routed("gather_into_tensor", "gather", facts.gather)
    scatter = _routed("scatter", "scatter", facts.scatter)
    alltoall = _routed("alltoall", "all_to_all", facts.all_to_all)
    all_to_all_single = alltoall_base = _routed("alltoall_base", "all_to_all", facts.all_to_all_single)


hide_from_compiler(CudaCalls, StreamWork)
