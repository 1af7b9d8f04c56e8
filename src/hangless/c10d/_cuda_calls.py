"""The calls of a `ProcessGroup` on CUDA tensors.

Each is recorded in the ledger, and handed to torch's NCCL backend with the arguments that it came with. That
part is a function, always named `run`, which takes the stock NCCL group and makes the call on it. A call that
repeats an earlier one takes the shorter way of `_cuda_repeats.py`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from hangless._native import cuda_signature
from hangless.c10d import _cuda_metadata as metadata
from hangless.c10d._arguments import ASYNC, argument_error, options_of, valid_rank
from hangless.c10d._collectives import Collectives
from hangless.c10d._cuda_barriers import gpu_for_barrier, work_before_barrier
from hangless.c10d._cuda_repeats import OPTION_FIELDS, remember, repeat
from hangless.c10d._runner import FINISHED, ReadyHandle
from hangless.compat import _cuda
from hangless.compat._runtime import hide_from_compiler
from hangless.compat._world import OPTION_TYPES
from hangless.engines.multihost._headers import balance_of
from hangless.engines.nccl._call import CudaCallInfo, Launch, StreamCall
from hangless.group._waiting import wait_on_host
from hangless.group._work import Batch
from hangless.group.cuda._group import CudaGroup
from hangless.group.cuda._replays import note_captured
from hangless.group.cuda._stream_point import StreamPoint
from hangless.group.cuda._work import StreamWork
from hangless.record import _layout as layout
from hangless.record._agreement import PAIRWISE
from hangless.record._layout import FAILED

if TYPE_CHECKING:
    from hangless._native import CallOptions

_DONE = ReadyHandle(FINISHED)
"""For a call that needs no handle of its own: a blocking one, or a part of a batch."""
_TENSOR_NAMES = (
    *("output", "outputs", "output_tensor", "output_tensors", "output_lists", "outputTensor"),
    *("tensor", "tensors", "input", "inputs", "input_tensor", "input_tensors", "input_list", "inputTensor"),
    *("output_split_sizes", "input_split_sizes"),
)
"""What torch calls the arguments before the options, in the order in which they come."""


def _cuda_device_of(tensors: Any) -> int | None:
    """The device index of the first tensor in these nested lists, or None unless it is a CUDA tensor."""
    while isinstance(tensors, (list, tuple)):
        if not tensors:
            return None
        first = tensors[0]
        is_empty_list = type(first) is list and not first  # Such as a gather's outputs, away from its root.
        tensors = tensors[1:] if is_empty_list else first
    return tensors.get_device() if isinstance(tensors, Tensor) and tensors.is_cuda else None


def _routed(name: str, call: str, describe: Callable[..., CudaCallInfo]) -> Any:
    """The method `name`, which gives CUDA tensors to NCCL and all others to `Collectives`.

    `call` is its name in messages, and `describe` its function in `_cuda_metadata`.
    """
    on_cpu = getattr(Collectives, name)
    # `describe` takes the group's size, the rank and the options, and then the call's tensor arguments.
    tensor_count = len(inspect.signature(describe).parameters) - 3
    is_rooted = describe in (metadata.reduce, metadata.broadcast, metadata.gather, metadata.scatter)

    def method(self: CudaCalls, *args: Any, **named: Any) -> Any:
        signature = None if named or self._batch is not None else cuda_signature(name, args, OPTION_FIELDS)
        if signature and (handle := repeat(self._group, signature, name, args)) is not None:
            return handle
        tensor_args = args[:tensor_count]
        if len(tensor_args) < tensor_count:
            tensor_args += tuple([named[key] for key in _TENSOR_NAMES if key in named])
        device = _cuda_device_of(tensor_args)
        if device is None:
            return on_cpu(self, *args, **named)
        opts: Any = named.get("opts") if named else args[-1]
        group = self._group
        if type(opts) not in OPTION_TYPES:
            others = {key: value for key, value in named.items() if key not in _TENSOR_NAMES}
            rest = args[tensor_count:] or (None,)
            opts = options_of(call, rest[0], rest[1:], others)
        if is_rooted:
            valid_rank(call, "root", opts.rootRank, group.size)
        info = describe(group.size, group.rank, opts, *tensor_args)
        handle = self._run(call, opts, (), self._start, device, info, methodcaller(name, *args, **named))
        remember(self._cuda_half, signature, info, device, not opts.asyncOp)
        return handle

    method.__name__ = name
    return method


class CudaCalls(Collectives):
    """The mixin that adds calls on CUDA tensors to `Collectives`, for a group that has a CUDA half."""

    _batch: list[tuple[StreamCall, Callable[[Any], Any]]] | None = None
    """The calls held back since `_start_coalescing`, each with its `run`. None outside a CUDA batch."""
    _batch_device = 0

    @property
    def _cuda_half(self) -> CudaGroup:
        assert self._group.cuda
        return self._group.cuda

    options = property(lambda self: self._cuda_half.nccl_options())

    def _start(
        self, call_options: CallOptions, device: int, info: CudaCallInfo, run: Callable[[Any], Any]
    ) -> ReadyHandle:
        """The start function that `_run` gets for every CUDA call."""
        cuda = self._group.cuda
        assert cuda
        supervised = cuda.supervised
        if supervised.verdict or supervised.departure or cuda.context.forked:
            raise supervised.error()
        blocking, call_site, _, timeout_ns = call_options
        call = StreamCall(cuda.comm, info, call_site, timeout_ns)
        if self._batch is not None:
            self._batch.append((call, run))
            return _DONE
        if _cuda.is_capturing():
            return ReadyHandle(self._capture((call,), device, run) or FINISHED)
        work = self._launch(cuda, (call,), device, blocking, run)
        return _DONE if blocking else ReadyHandle(work)

    def _capture(self, calls: Launch, device: int, run: Callable[[Any], Any]) -> Any:
        """Puts the calls into the graph that is being captured. They run only when that is replayed."""
        group = self._group
        cuda = self._cuda_half
        cuda.communicator.get()
        cuda.communicator.is_in_graphs = True
        work = cuda.communicator.call(run)
        note_captured(cuda, calls, device, lambda: group.timeout_ns)
        return work

    def _launch(
        self,
        cuda: CudaGroup,
        calls: Launch,
        device: int,
        blocking: bool,
        run: Callable[[Any], Any],
        is_batch: bool = False,
    ) -> StreamWork | None:
        """Launches one call, or a batch as one. Returns the handle, or None for a blocking call."""
        compare = self._all_ranks_agree if cuda.settings.strict else None
        work = cuda.comm.launch(calls, device, blocking, run, compare, is_batch)
        if calls[-1].state == FAILED:
            raise cuda.supervised.error()
        if cuda.context.had_verdict:
            cuda.async_errors.start_afresh()
        if not blocking:
            return StreamWork(cuda, calls, work)
        # As with stock NCCL, any other blocking call holds up only the current stream, and not the host.
        if cuda.blocking_wait or calls[-1].kind == layout.BARRIER:
            wait_on_host(cuda.supervised, calls[-1], None)
        return None

    def _all_ranks_agree(self, call: StreamCall) -> bool:
        """Whether all ranks are about to launch matching calls. They compare through the CPU half.

        The calls match if their digests are equal, and the balances of their pairwise sizes add up to zero.
        """
        group = self._group
        balance = balance_of(group.rank, *call.sizes()) if call.kind in PAIRWISE else 0
        signed_balance = balance - (balance >> 63 << 64)  # The same 64 bits, as an int64 holds them.
        own = torch.tensor([call.info.agreed, signed_balance], device="cpu")
        everyone = own.new_empty(group.size, 2)
        call_options = True, call.site, 0, call.timeout
        if group.engine.all_gather_into(call_options, [everyone], [own]).state != layout.DONE:
            raise group.error()
        digests_are_equal = bool(everyone[:, 0].eq(own[0]).all())
        return digests_are_equal and not everyone[:, 1].sum()

    def _start_coalescing(self, device: object = None) -> None:
        if not isinstance(device, torch.device) or device.type != "cuda":
            return super()._start_coalescing(device)
        self._batch = []
        self._batch_device = _cuda.current_device() if device.index is None else device.index
        return None

    def _end_coalescing(self, device: object = None) -> Any:
        """Launches the whole batch, so that NCCL's group of calls is begun and ended on one thread."""
        batch, self._batch = self._batch, None
        index = self._batch_device
        if batch is None:
            return super()._end_coalescing(device)

        def run(nccl: Any) -> Any:
            gpu = torch.device("cuda", index)
            try:  # First, since an interruption comes as a call returns, and NCCL's group must not stay open.
                nccl._start_coalescing(gpu)
                _, run_first = batch[0]
                run_first(nccl)  # If NCCL refuses this one, nothing has been sent.
                try:
                    for _, run_next in batch[1:]:
                        run_next(nccl)
                except Exception as error:  # The calls before it go ahead, and cannot be taken back.
                    raise dist.DistBackendError(f"NCCL refused a part of a batch: {error}") from error
            finally:
                work = nccl._end_coalescing(gpu)
            return work

        if not batch:
            return FINISHED
        calls = tuple([call for call, _ in batch])
        if _cuda.is_capturing():
            return self._capture(calls, index, run)
        try:
            return self._launch(self._cuda_half, calls, index, False, run, is_batch=True)
        except BaseException as error:
            self._group.on_exception(error)
            raise

    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing

    def barrier(self, opts: Any = None, *more: Any, **named: Any) -> Any:
        opts = options_of("barrier", opts, more, named)
        index = gpu_for_barrier(self._group, opts)
        if index is None:
            return self._barrier_on_cpu(opts)
        # An all-reduce, because NCCL's own barrier would wait for the device where nothing can interrupt it.
        reduction = dist.AllreduceOptions()
        reduction.asyncOp = opts.asyncOp

        def run(nccl: Any) -> Any:
            return nccl.allreduce([_cuda.barrier_tensor(index)], reduction)

        return self._run("barrier", opts, (), self._start, index, metadata.BARRIER, run)

    def _barrier_on_cpu(self, opts: Any) -> Any:
        earlier_work = work_before_barrier(self._group)
        if earlier_work and opts.asyncOp:
            return Batch([self._barrier(opts), earlier_work])
        if earlier_work:
            earlier_work.wait()  # First, so that a rank which returns knows that all ranks' streams are done.
        return self._barrier(opts)

    def _send_or_recv(self, call: str, kind: int, tensors: Sequence[Tensor], peer: int, tag: int) -> Any:
        """Returns None for CPU tensors."""
        args = tensors, peer, tag
        signature = cuda_signature(call, args, OPTION_FIELDS) if self._batch is None else None
        if signature and (handle := repeat(self._group, signature, call, args)) is not None:
            return handle
        device = _cuda_device_of(tensors)
        if device is None:
            return None
        info = metadata.message(kind, tensors, valid_rank(call, "peer", peer, self._group.size))
        handle = self._run(call, ASYNC, (), self._start, device, info, methodcaller(call, *args))
        remember(self._cuda_half, signature, info, device, False)
        return handle

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:
        handle = self._send_or_recv("send", layout.SEND, tensors, dstRank, tag)
        return handle or super().send(tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:
        handle = self._send_or_recv("recv", layout.RECV, tensors, srcRank, tag)
        return handle or super().recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        if _cuda_device_of(tensors) is not None:
            raise argument_error("recv", "NCCL cannot receive from any source; pass src, or a CPU tensor")
        return super().recv_anysource(tensors, tag)

    allreduce = _routed("allreduce", "all_reduce", metadata.all_reduce)
    allreduce_sparse = allreduce
    allreduce_coalesced = _routed("allreduce_coalesced", "all_reduce", metadata.all_reduce)
    reduce = _routed("reduce", "reduce", metadata.reduce)
    broadcast = _routed("broadcast", "broadcast", metadata.broadcast)
    allgather = _routed("allgather", "all_gather", metadata.all_gather)
    allgather_coalesced = _routed("allgather_coalesced", "all_gather", metadata.all_gather)
    # From here on, a second name is what another version of torch calls the same method.
    all_gather_single = _routed("_allgather_base", "all_gather", metadata.all_gather)
    _allgather_base = all_gather_single
    all_gather_single_coalesced = _routed(
        "allgather_into_tensor_coalesced", "all_gather", metadata.all_gather
    )
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter = _routed("reduce_scatter", "reduce_scatter", metadata.reduce_scatter)
    reduce_scatter_single = _routed("_reduce_scatter_base", "reduce_scatter", metadata.reduce_scatter)
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_single_coalesced = _routed(
        "reduce_scatter_tensor_coalesced", "reduce_scatter", metadata.reduce_scatter
    )
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather = _routed("gather", "gather", metadata.gather)
    gather_single = _routed("gather_into_tensor", "gather", metadata.gather)
    gather_into_tensor = gather_single
    scatter = _routed("scatter", "scatter", metadata.scatter)
    alltoall = _routed("alltoall", "all_to_all", metadata.all_to_all)
    all_to_all_single = _routed("alltoall_base", "all_to_all", metadata.all_to_all_single)
    alltoall_base = all_to_all_single


# A new class whose methods a call passes through has to be listed too, or torch.compile traces into it.
hide_from_compiler(CudaCalls, StreamWork, StreamPoint)
