"""A bad argument is named, nothing is sent, and the group works on."""

import pytest
import torch
import torch.distributed as dist
from c10d.calls import seeded_calls as calls
from c10d.calls.local_reference import DTYPES, MEANINGFUL
from c10d.calls.seeded_calls import Case, all_gather_single, reduce_scatter_single
from torch import ones

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*(deprecated|ComplexHalf|prototype|beta)"),
]
Op = dist.ReduceOp


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    """As FSDP leaves a parameter between uses."""
    tensor = ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def world():
    return dist.group.WORLD


def premul(factor):
    return dist._make_nccl_premul_sum(factor)


BAD_VALUES = {
    "all_reduce: tensor is on device meta": lambda: dist.all_reduce(ones(2, device="meta")),
    "all_reduce: tensor is written to, but its elements share": lambda: dist.all_reduce(ones(1).expand(3)),
    "all_reduce: tensor is sparse or nested": lambda: dist.all_reduce(ones(2, 2).to_sparse_csr()),
    "broadcast: tensor is sparse or nested": lambda: dist.broadcast(ones(2).to_sparse(), 0),
    "send: tensor is sparse or nested": lambda: dist.isend(torch.nested.nested_tensor([ones(2)]), 1),
    "tensor is a Wrapper with no memory": lambda: dist.all_reduce(Wrapper()),
    "all_reduce: tensor .* storage": lambda: dist.all_reduce(freed()),
    "tensor is a lazily conjugated": lambda: dist.reduce(ones(2, dtype=torch.cfloat).conj(), 0),
    "tensors must hold one tensor, not 2": lambda: world().allreduce([ones(1), ones(1)]),
    "tensors is an empty list": lambda: world().allreduce_coalesced([]),
    r"op ReduceOp.MAX is not defined for a sparse": lambda: dist.all_reduce(ones(2).to_sparse(), Op.MAX),
    "PREMUL_SUM needs one real number": lambda: world().allreduce(ones(2), Op.PREMUL_SUM),
    "needs one real number as its factor": lambda: dist.all_reduce(ones(2), premul(ones(1) * 1j)),
    "op ReduceOp.BAND has no meaning": lambda: world().allreduce_coalesced(
        [ones(1, dtype=torch.int32), ones(1)], Op.BAND
    ),
    "broadcast: invalid source rank 2": lambda: dist.broadcast(ones(1), group_src=2),
    "reduce: invalid destination rank -1": lambda: dist.reduce(ones(1), group_dst=-1),
    "gather: invalid destination rank 5": lambda: dist.gather(ones(1), group_dst=5),
    "scatter: invalid source rank 5": lambda: dist.scatter(ones(1), group_src=5),
    "send: invalid destination rank 2": lambda: dist.send(ones(1), group_dst=2),
    "recv: invalid source rank -1": lambda: dist.recv(ones(1), group_src=-1),
    "send: the tag must be": lambda: dist.send(ones(1), 1, tag=-1),
    "recv: the tag must be": lambda: dist.recv(ones(1), tag=1.5),
    "tensor_list must hold one tensor for each of the 2 ranks": lambda: dist.all_gather([ones(1)], ones(1)),
    r"tensor_list\[0\] has 2 elements": lambda: dist.all_gather([ones(2), ones(1)], ones(1)),
    "all_gather: output has 3 elements": lambda: all_gather_single(ones(3), ones(2)),
    "all_gather: output has dtype torch.float64": lambda: all_gather_single(ones(4).double(), ones(2)),
    "output_tensor_lists must hold 2 lists": lambda: dist.all_gather_coalesced([[ones(1)]], [ones(1)]),
    "there are 2 outputs for 1 inputs": lambda: world().allgather_into_tensor_coalesced(
        [ones(2)] * 2, [ones(1)]
    ),
    "gather_list must hold one tensor for each": lambda: dist.gather(ones(1), [ones(1)] * 3, 0),
    r"scatter_list\[0\] has 2 elements": lambda: dist.scatter(ones(1), [ones(2), ones(1)], 0),
    "input_list must hold one tensor for each": lambda: dist.reduce_scatter(ones(1), [ones(1)]),
    "reduce_scatter: input has 3 elements": lambda: reduce_scatter_single(ones(2), ones(3)),
    "input_tensor_list must hold one tensor": lambda: dist.all_to_all([ones(1), ones(1)], [ones(1)]),
    "input, 3, does not divide equally": lambda: dist.all_to_all_single(ones(4), ones(3)),
    "input has no dimension": lambda: dist.all_to_all_single(ones(2), ones(())),
    r"input_split_sizes is \[3, -1\]": lambda: dist.all_to_all_single(ones(2), ones(2), [1, 1], [3, -1]),
    r"output_split_sizes is \[2\]": lambda: dist.all_to_all_single(ones(2), ones(2), [2], [1, 1]),
    "send itself 4 bytes, but expect 8": lambda: dist.all_to_all_single(ones(2), ones(2), [2, 0], [1, 1]),
}
BAD_TYPES = {
    "tensor must be a tensor, not int": lambda: world().allreduce([1]),
    "tensor must be a tensor, not NoneType": lambda: world().allreduce(),
    "tensor_list must be a list of tensors": lambda: world().allgather(ones(2), ones(1)),
    "op must be a ReduceOp, not 1": lambda: world().allreduce(ones(1), 1),
    "op must be a ReduceOp, not 'sum'": lambda: world().allreduce(ones(1), op="sum"),
    "timeout must be a timedelta, not 5": lambda: world().broadcast(ones(1), 0, timeout=5),
    "barrier: timeout must be a timedelta": lambda: world().monitored_barrier("soon"),
    "unexpected argument 'root'": lambda: world().allreduce(ones(1), root=0),
    "too many arguments": lambda: world().barrier(None, None),
    "input_split_sizes must be whole numbers": lambda: dist.all_to_all_single(
        ones(2), ones(2), None, [1.5, 1.5]
    ),
}


@pytest.fixture(autouse=True)
def group_works_on():
    yield
    Case(1, 5).start(calls.all_reduce).verify()
    Case(2, 5).start(calls.ring).verify()


@pytest.mark.parametrize(
    ("kind", "table"), [(ValueError, BAD_VALUES), (TypeError, BAD_TYPES)], ids=["value", "type"]
)
def test_the_error_names_the_argument(kind, table):
    # On one rank only, so that anything sent would put the ranks out of step.
    for message, call in table.items() if dist.get_rank() == 0 else ():
        with pytest.raises(kind, match=f"^hangless: .*{message}"):
            call()


def test_an_op_with_no_meaning_for_the_dtype():
    for name, dtypes in MEANINGFUL.items() if dist.get_rank() == 0 else ():
        op = premul(2.0) if name == "PREMUL_SUM" else getattr(Op, name)
        for dtype in {*DTYPES, torch.float8_e8m0fnu} - set(dtypes):
            with pytest.raises(ValueError, match=f"op ReduceOp.{name} has no meaning for dtype {dtype}"):
                dist.reduce(torch.empty(2, dtype=dtype), 0, op)


def test_a_call_that_make_fx_would_drop_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    with pytest.raises(ValueError, match="make_fx cannot record"):
        make_fx(lambda tensor: dist.all_reduce(tensor))(ones(2))
    dist.barrier()
