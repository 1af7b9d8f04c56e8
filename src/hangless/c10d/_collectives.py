"""The calls of a `ProcessGroup` on CPU tensors, under every name and in every form that torch uses for them.

A common call first tries `_run_fast`, which takes it if its arguments are of the usual kind. Otherwise the
method checks its arguments, and passes `_run` the engine's function that starts the call.

Torch passes an options object, but a program that calls a method itself may pass loose arguments, as in
`group.reduce(tensor, 0, op)`. Those arrive in `opts`, `more` and `named`.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor

from hangless.c10d import _arguments as check
from hangless.c10d._arguments import (
    ASYNC,
    argument_error,
    dense_tensor,
    dense_tensors,
    options_of,
    single_item,
)
from hangless.c10d._runner import CallRunner
from hangless.compat._runtime import (
    complex_behind,
    hide_from_compiler,
)
from hangless.engines import _fast_path as fast
from hangless.engines import _sparse
from hangless.engines._interface import Op
from hangless.engines._views import sizes
from hangless.group._work import Batch, CpuWork, Work
from hangless.record._layout import NO_PEER, REDUCE_OPS


class Collectives(CallRunner):
    """The mixin that gives a process group and its backend their collectives, sends and receives."""

    _unpacking: dict[Op, Work]
    """The sparse all-reduces whose results are still packed. Whoever first asks for one unpacks it."""

    def barrier(self, opts: Any = None, *more: Any, **named: Any) -> Any:
        if not self._unpacking and (handle := self._run_fast(fast.BARRIER, None, None, opts)):
            return handle
        return self._barrier(options_of("barrier", opts, more, named))

    def _barrier(self, opts: Any) -> Any:
        """Starts a barrier, after which all earlier collectives have their results, awaited or not."""
        earlier = list(self._unpacking.values())
        work = self._run("barrier", opts, (), self._group.engine.barrier)
        return Batch([*earlier, work]) if earlier else work

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """An ordinary blocking barrier, since every barrier here names all the ranks that did not come."""
        # Zero means no limit to other calls, but no waiting to this one.
        timeout = options_of("barrier", timeout, (), {}).timeout or timedelta(microseconds=1)
        self._barrier(check.LooseOptions(timeout=timeout, asyncOp=False)).wait()

    def broadcast(self, tensors: Any = None, opts: Any = None, *more: Any, **named: Any) -> Any:
        if handle := self._run_fast(fast.BROADCAST, tensors, None, opts):
            return handle
        call = "broadcast"
        group = self._group
        tensors = named.pop("tensor", tensors)
        opts = options_of(call, opts, more, named)
        tensor = single_item(call, "tensors", tensors)
        root = check.valid_rank(call, "source", opts.rootRank, group.size)
        tensor = dense_tensor(call, "tensor", tensor, root != group.rank)
        return self._run(call, opts, [tensor], group.engine.broadcast, tensor, root)

    def allreduce(self, tensors: Any = None, opts: Any = None, *more: Any, **named: Any) -> Any:
        if handle := self._run_fast(fast.ALL_REDUCE, tensors, None, opts):
            return handle
        call = "all_reduce"
        tensor = single_item(call, "tensors", named.pop("tensor", tensors))
        opts = options_of(call, opts, more, named)
        if getattr(tensor, "is_sparse", False) and tensor.is_cpu:
            return self._allreduce_sparse(tensor, opts)
        tensors = [dense_tensor(call, "tensor", tensor)]
        reduction = check.reduction(call, opts.reduceOp, tensor.dtype)
        return self._run(call, opts, tensors, self._group.engine.all_reduce, tensors, reduction)

    allreduce_sparse = allreduce

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Any:
        """Gathers the entries of all ranks. They are added up when the handle is first asked for them."""
        call = "sparse_all_reduce"
        group = self._group
        tensor = complex_behind(tensor)
        reduction = check.reduction(call, opts.reduceOp, tensor.dtype)
        code, weight = reduction
        if REDUCE_OPS[code] not in ("sum", "avg", "premul_sum"):
            raise argument_error(
                call, f"op ReduceOp.{REDUCE_OPS[code].upper()} is not defined for a sparse tensor"
            )
        packed = _sparse.pack(tensor, weight)
        # Even a blocking call starts as an asynchronous one, to get a handle that can unpack the result.
        async_opts = check.LooseOptions(timeout=opts.timeout)
        work = self._run(call, async_opts, [tensor], group.engine.gather_sparse, tensor, packed, reduction)

        def unpack(op: Op) -> None:
            _sparse.unpack_into(tensor, op.received(), group.size, REDUCE_OPS[code] == "avg")
            self._unpacking.pop(op, None)

        self._unpacking[work.op] = work
        work.finish_with(unpack)
        if not opts.asyncOp:
            work.wait()
        return work

    def _run_by_dtype(self, call: str, opts: Any, start: Callable[..., Op], *lists: list[Tensor]) -> Any:
        """Starts one reduction for each dtype. `lists` are the outputs, and then the inputs if there are any.

        The reductions finish in order, so the last one's handle stands for all.
        """
        outputs = lists[0]
        reductions = {t.dtype: check.reduction(call, opts.reduceOp, t.dtype) for t in outputs}
        for dtype, reduction in reductions.items():
            chosen = ([tensor for tensor in tensors if tensor.dtype == dtype] for tensors in lists)
            work = self._run(call, opts, outputs, start, *chosen, reduction)
        return work

    def allreduce_coalesced(self, tensors: Any, opts: Any = None, *more: Any, **named: Any) -> Any:
        call = "all_reduce"
        opts = options_of(call, opts, more, named)
        tensors = dense_tensors(call, "tensors", tensors, None)
        return self._run_by_dtype(call, opts, self._group.engine.all_reduce, tensors)

    def reduce(self, tensors: Any = None, opts: Any = None, *more: Any, **named: Any) -> Any:
        if handle := self._run_fast(fast.REDUCE, tensors, None, opts):
            return handle
        call = "reduce"
        group = self._group
        tensors = named.pop("tensor", tensors)
        opts = options_of(call, opts, more, named)
        root = check.valid_rank(call, "destination", opts.rootRank, group.size)
        tensor = dense_tensor(call, "tensor", single_item(call, "tensors", tensors), root == group.rank)
        reduction = check.reduction(call, opts.reduceOp, tensor.dtype)
        return self._run(call, opts, [tensor], group.engine.reduce, tensor, root, reduction)

    def _one_per_rank(self, call: str, name: str, tensors: Any, own: Tensor, written: bool) -> list[Tensor]:
        """Checks a list of one tensor per rank: all of `own`'s dtype, and this rank's of its size too."""
        group = self._group
        tensors = dense_tensors(call, name, tensors, group.size, written)
        check.same_dtype(call, name, tensors, own)
        check.matching_size(call, f"{name}[{group.rank}]", tensors[group.rank], 1, "this rank's tensor", own)
        return tensors  # type: ignore[no-any-return]

    def allgather(
        self,
        output_tensors: Any = None,
        input_tensors: Any = None,
        opts: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        if handle := self._run_fast(fast.ALL_GATHER_LIST, output_tensors, input_tensors, opts):
            return handle
        call = "all_gather"
        input_tensors = named.pop("input_tensor", input_tensors)
        tensor = dense_tensor(call, "tensor", single_item(call, "input_tensors", input_tensors), False)
        outputs = self._one_per_rank(call, "tensor_list", output_tensors, tensor, True)
        start = self._group.engine.all_gather
        by_rank = [[output] for output in outputs]
        return self._run(call, options_of(call, opts, more, named), outputs, start, by_rank, [tensor])

    def allgather_coalesced(
        self, output_lists: Any, input_list: Any, opts: Any = None, *more: Any, **named: Any
    ) -> Any:
        call = "all_gather"
        group = self._group
        inputs = dense_tensors(call, "input_tensor_list", input_list, None, False)
        if len(output_lists) != group.size or any(len(tensors) != len(inputs) for tensors in output_lists):
            raise argument_error(
                call, f"output_tensor_lists must hold {group.size} lists of {len(inputs)} tensors"
            )
        by_rank = [
            dense_tensors(call, f"output_tensor_lists[{r}]", tensors, None)
            for r, tensors in enumerate(output_lists)
        ]
        for index, tensor in enumerate(inputs):
            self._one_per_rank(
                call, f"output {index} of output_tensor_lists", [row[index] for row in by_rank], tensor, True
            )
        outputs = [tensor for tensors in by_rank for tensor in tensors]
        return self._run(
            call, options_of(call, opts, more, named), outputs, group.engine.all_gather, by_rank, inputs
        )

    def _checked_pairs(
        self, call: str, outputs: Any, inputs: Any, gathering: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Checks that each output of a gather, or each input of a scatter, holds one block for every rank."""
        outputs = dense_tensors(call, "output", outputs, None)
        inputs = dense_tensors(call, "input", inputs, None, False)
        if len(outputs) != len(inputs):
            raise argument_error(call, f"there are {len(outputs)} outputs for {len(inputs)} inputs")
        for output, input in zip(outputs, inputs, strict=True):
            if gathering:
                check.matching_size(call, "output", output, self._group.size, "input", input)
            else:
                check.matching_size(call, "input", input, self._group.size, "output", output)
        return outputs, inputs

    def all_gather_single_coalesced(
        self, outputs: Any, inputs: Any, opts: Any = None, *more: Any, **named: Any
    ) -> Any:
        call = "all_gather"
        outputs, inputs = self._checked_pairs(call, outputs, inputs, gathering=True)
        start = self._group.engine.all_gather_into
        return self._run(call, options_of(call, opts, more, named), outputs, start, outputs, inputs)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None, *more: Any, **named: Any) -> Any:
        if handle := self._run_fast(fast.ALL_GATHER, output, input, opts):
            return handle
        return self.all_gather_single_coalesced([output], [input], opts, *more, **named)

    def gather(
        self,
        output_tensors: Any = None,
        input_tensors: Any = None,
        opts: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        call = "gather"
        group = self._group
        input_tensors = named.pop("input_tensor", input_tensors)
        opts = options_of(call, opts, more, named)
        root = check.valid_rank(call, "destination", opts.rootRank, group.size)
        tensor = dense_tensor(call, "tensor", single_item(call, "input_tensors", input_tensors), False)
        outputs = []
        if root == group.rank and isinstance(output_tensors, Tensor):
            outputs = [dense_tensor(call, "gather_tensor", output_tensors)]
            check.matching_size(call, "gather_tensor", outputs[0], group.size, "tensor", tensor)
        elif root == group.rank:
            outputs = self._one_per_rank(call, "gather_list", output_tensors, tensor, True)
        return self._run(call, opts, outputs, group.engine.gather, outputs, tensor, root)

    def scatter(
        self,
        output_tensors: Any = None,
        input_tensors: Any = None,
        opts: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        call = "scatter"
        group = self._group
        output_tensors = named.pop("output_tensor", output_tensors)
        opts = options_of(call, opts, more, named)
        root = check.valid_rank(call, "source", opts.rootRank, group.size)
        tensor = dense_tensor(call, "tensor", single_item(call, "output_tensors", output_tensors))
        inputs = []
        if root == group.rank:
            inputs = self._one_per_rank(call, "scatter_list", input_tensors, tensor, False)
        return self._run(call, opts, [tensor], group.engine.scatter, tensor, inputs, root)

    def reduce_scatter(
        self,
        output_tensors: Any = None,
        input_tensors: Any = None,
        opts: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        if handle := self._run_fast(fast.REDUCE_SCATTER_LIST, output_tensors, input_tensors, opts):
            return handle
        call = "reduce_scatter"
        output_tensors = named.pop("output", output_tensors)
        input_tensors = named.pop("input", input_tensors)
        opts = options_of(call, opts, more, named)
        output = dense_tensor(call, "output", single_item(call, "output_tensors", output_tensors))
        inputs = self._one_per_rank(call, "input_list", input_tensors, output, False)
        reduction = check.reduction(call, opts.reduceOp, output.dtype)
        return self._run(call, opts, [output], self._group.engine.reduce_scatter, output, inputs, reduction)

    def reduce_scatter_single_coalesced(
        self, outputs: Any, inputs: Any, opts: Any = None, *more: Any, **named: Any
    ) -> Any:
        call = "reduce_scatter"
        opts = options_of(call, opts, more, named)
        pairs = self._checked_pairs(call, outputs, inputs, gathering=False)
        return self._run_by_dtype(call, opts, self._group.engine.reduce_scatter_from, *pairs)

    def reduce_scatter_single(
        self, output: Any = None, input: Any = None, opts: Any = None, *more: Any, **named: Any
    ) -> Any:
        if handle := self._run_fast(fast.REDUCE_SCATTER, output, input, opts):
            return handle
        output = named.pop("outputTensor", output)
        input = named.pop("inputTensor", input)
        return self.reduce_scatter_single_coalesced([output], [input], opts, *more, **named)

    def _all_to_all(
        self,
        opts: Any,
        outputs: list[Tensor],
        inputs: list[Tensor],
        sent: tuple[int, ...],
        expected: tuple[int, ...],
    ) -> Any:
        """Starts either form of all-to-all. `sent` and `expected` are the bytes to and from each rank."""
        call = "all_to_all"
        rank = self._group.rank
        if sent[rank] != expected[rank]:
            raise argument_error(
                call,
                f"the split sizes have this rank send itself {sent[rank]} bytes, but expect {expected[rank]}",
            )
        return self._run(call, opts, outputs, self._group.engine.all_to_all, outputs, inputs, sent, expected)

    def alltoall(
        self, output_tensors: Any, input_tensors: Any, opts: Any = None, *more: Any, **named: Any
    ) -> Any:
        call = "all_to_all"
        size = self._group.size
        outputs = dense_tensors(call, "output_tensor_list", output_tensors, size)
        inputs = dense_tensors(call, "input_tensor_list", input_tensors, size, False)
        return self._all_to_all(
            options_of(call, opts, more, named), outputs, inputs, sizes(inputs), sizes(outputs)
        )

    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: Any,
        input_split_sizes: Any,
        opts: Any = None,
        **named: Any,
    ) -> Any:
        are_lists = type(output_split_sizes) is list and type(input_split_sizes) is list
        is_even = are_lists and not output_split_sizes and not input_split_sizes
        if is_even and (handle := self._run_fast(fast.ALL_TO_ALL, output, input, opts)):
            return handle
        call = "all_to_all"
        size = self._group.size
        opts = options_of(call, opts, (), named)
        output = dense_tensor(call, "output", output)
        input = dense_tensor(call, "input", input, False)
        check.same_dtype(call, "output", [output], input)
        sent = check.split_bytes(call, "input", input, input_split_sizes, size)
        expected = check.split_bytes(call, "output", output, output_split_sizes, size)
        return self._all_to_all(opts, [output], [input], sent, expected)

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:
        if handle := self._run_fast(fast.SEND, tensors, None, dstRank, tag):
            return handle
        call = "send"
        group = self._group
        tensor = dense_tensor(call, "tensor", single_item(call, "tensors", tensors), False)
        peer = check.valid_rank(call, "destination", dstRank, group.size)
        return self._run(call, ASYNC, [tensor], group.engine.send, tensor, peer, check.valid_tag(call, tag))

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:
        if handle := self._run_fast(fast.RECV, tensors, None, srcRank, tag):
            return handle
        return self._recv(tensors, check.valid_rank("recv", "source", srcRank, self._group.size), tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        if handle := self._run_fast(fast.RECV_FROM_ANYONE, tensors, None, None, tag):
            return handle
        return self._recv(tensors, NO_PEER, tag)

    def _recv(self, tensors: Any, peer: int, tag: int) -> Any:
        call = "recv"
        tensor = dense_tensor(call, "tensor", single_item(call, "tensors", tensors))
        return self._run(
            call, ASYNC, [tensor], self._group.engine.recv, tensor, peer, check.valid_tag(call, tag)
        )

    # The names that other versions of torch call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_single = gather
    gather_into_tensor = gather


# A new class whose methods a call passes through has to be listed too, or torch.compile traces into it.
hide_from_compiler(CallRunner, Collectives, CpuWork, Work, Batch)
