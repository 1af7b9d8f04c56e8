"""The native fast path: which calls take it, and that it records and refuses what the checked call does."""

import contextlib
import ctypes
import gc
import itertools
import os
import struct
import sys
import weakref
from functools import partial
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from c10d.calls.seeded_calls import all_gather_single, reduce_scatter_single
from jobs import caught, line_of, until

from hangless.compat._option_offsets import option_offsets
from hangless.compat._world import OPTIONS
from hangless.engines._fast_path import FORMS
from hangless.record._reader import LedgerReader

two_ranks = pytest.mark.ranks(2)


def pair(dtype=torch.float32):
    return torch.ones(2, dtype=dtype)


def exchange(**named):
    other = 1 - dist.get_rank()
    sending = dist.isend(pair(), other, tag=5)
    dist.irecv(pair(), tag=5, **named).wait()
    sending.wait()


def round_trip():
    other = 1 - dist.get_rank()
    for function in (dist.recv, dist.send) if dist.get_rank() else (dist.send, dist.recv):
        function(pair(), other)


COLLECTIVES = {
    "barrier": dist.barrier,
    "broadcast": lambda **named: dist.broadcast(pair(), 1, **named),
    "all_reduce": lambda **named: dist.all_reduce(pair(torch.bfloat16), dist.ReduceOp.MAX, **named),
    "reduce": lambda **named: dist.reduce(pair(torch.int64), 1, dist.ReduceOp.BXOR, **named),
    "all_gather": lambda **named: all_gather_single(torch.ones(2, 2), torch.ones(1, 2), **named),
    "all_gather_list": lambda **named: dist.all_gather([pair(), pair()], pair(), **named),
    "reduce_scatter": lambda **named: reduce_scatter_single(pair(), torch.ones(4), **named),
    "reduce_scatter_list": lambda **named: dist.reduce_scatter(pair(), [pair(), pair()], **named),
    "all_to_all": lambda **named: dist.all_to_all_single(pair(), pair(), **named),
}
COMMON_CALLS = {
    **COLLECTIVES,
    **{f"async {name}": lambda call=call: call(async_op=True).wait() for name, call in COLLECTIVES.items()},
    "exchange": lambda: exchange(src=1 - dist.get_rank()),
    "exchange with anyone": exchange,
    "round trip": round_trip,
}


def functions_run_by(call):
    """The names of the Python functions of hangless that run during the call."""
    names = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("hangless."):
            names.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.integration
@two_ranks
def test_from_a_known_line_no_common_call_checks_or_searches_in_python():
    for name, call in COMMON_CALLS.items():
        _, second = [functions_run_by(call) for _ in range(2)]
        assert "_run_fast" in second, name
        assert not second & {"_run", "dense_tensor", "here"}, name


@pytest.mark.integration
@two_ranks
def test_torchs_blocking_send_and_receive_need_no_handle():
    assert "_handle_of" not in functions_run_by(round_trip)


@pytest.mark.integration
@two_ranks
def test_a_blocking_receive_still_returns_its_sender():
    for named in ({"src": 0}, {"group_src": 0}, {}):
        tensor = torch.tensor([7.0 if dist.get_rank() == 0 else 0.0])
        if dist.get_rank() == 0:
            dist.send(tensor, 1)
        else:
            assert dist.recv(tensor, **named) == 0
        assert tensor.item() == 7


def records_of(call):
    """What the ledger says of the calls that `call` makes, apart from their numbers and times."""
    with contextlib.closing(LedgerReader(os.dup(dist.group.WORLD._group.context.ledger.fd))) as ledger:
        last = max(record.id for record in ledger.snapshot(10).operations)
        call()
        records = [record for record in ledger.snapshot(10).operations if record.id > last]
    what = ("kind", "dtype", "itemsize", "count", "reduce_op", "peer", "tag", "signature")
    return [attrgetter("state", "site", "timeout", *what)(record) for record in records]


@two_ranks
def test_it_records_what_the_checked_call_records():
    group = dist.group.WORLD._group
    for name, call in COMMON_CALLS.items():
        records = []
        for is_fast in (False, True):
            group.allows_shortcut = is_fast
            records.append(records_of(call))
        assert records[0], name
        assert records[0] == records[1], name


@pytest.mark.integration
@two_ranks
def test_a_handle_has_the_calls_outputs():
    outputs = [pair(), pair()]
    result = dist.all_gather(outputs, pair() * dist.get_rank(), async_op=True).get_future().wait()
    assert [tensor.data_ptr() for tensor in result] == [tensor.data_ptr() for tensor in outputs]
    assert [tensor.tolist() for tensor in result] == [[0, 0], [1, 1]]


@pytest.mark.integration
@two_ranks
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_that_do_not_fit_together_are_refused():
    for call, problem in [
        (partial(all_gather_single, torch.ones(5), pair()), "its size must be"),
        (partial(all_gather_single, torch.ones(4, dtype=torch.int32), pair()), "dtype"),
        (partial(reduce_scatter_single, pair(), torch.ones(3)), "its size must be"),
        (partial(dist.all_gather, [pair()], pair()), "each of the 2 ranks"),
        (partial(dist.all_to_all_single, torch.ones(3, 2), torch.ones(3, 2)), "does not divide"),
        (partial(dist.all_to_all_single, torch.ones(3, 2), torch.ones(6)), "does not divide"),
        (partial(dist.all_to_all_single, torch.ones(()), torch.ones(())), "no dimension"),
        (partial(dist.broadcast, pair(), group_src=2), "invalid source rank"),
        (partial(dist.isend, pair(), group_dst=-1), "invalid destination rank"),
        (partial(dist.isend, pair(), 1, tag=-1), "tag"),
        (partial(dist.irecv, pair(), 1, tag=2**63), "tag"),
        (partial(dist.irecv, torch._neg_view(pair()), 1), "negated"),
        (partial(dist.isend, pair().to_sparse(), 1), "sparse"),
        (partial(dist.isend, torch.nested.nested_tensor([pair(), pair()]), 1), "nested"),
        # DLPack describes this dtype as it does uint8.
        (partial(dist.all_reduce, torch.empty(2, dtype=torch.uint4)), "no meaning"),
    ]:
        with pytest.raises(ValueError, match=problem):
            call()


@two_ranks
def test_a_verdict_has_the_line_of_each_call_in_a_function():
    def reduce_twice(extra):
        dist.all_reduce(pair())
        dist.all_reduce(torch.ones(3 + extra))

    reduce_twice(0)
    message = str(caught(reduce_twice, dist.get_rank()))
    assert message.count(line_of(reduce_twice, "3 + extra")) == 2
    assert message.count(line_of(reduce_twice, "pair()")) == 1  # As the last call on which the ranks agreed.


@two_ranks
def test_no_call_keeps_its_tensors_or_its_group():
    group = dist.new_group()
    tensors = [pair(), pair(), pair(), torch.ones(3)]
    dist.all_gather(tensors[:2], tensors[2], group, async_op=True).wait()
    with pytest.raises(ValueError, match="its size must be"):
        all_gather_single(tensors[3], tensors[2], group)
    references = [weakref.ref(tensor) for tensor in tensors] + [weakref.ref(group._group)]
    dist.destroy_process_group(group)
    del group, tensors

    def are_all_freed():
        gc.collect()
        return all(reference() is None for reference in references)

    until(are_all_freed)  # The watchdog is the last to let go of a group.


@pytest.mark.integration
def test_the_fields_of_all_options_are_found():
    assert all(form.offsets for form in FORMS if form.options)
    assert all(form.blocking_callers for form in FORMS if form.has_peer)
    offsets = option_offsets(OPTIONS["Reduce"])
    assert min(offsets) >= 0
    assert len(set(offsets)) == len(offsets)


@pytest.mark.parametrize("kind", ["one address", "wrong addresses", "other values"])
def test_options_of_another_layout_have_no_offsets(kind):
    zeros = [ctypes.create_string_buffer(256) for _ in range(4)]
    addresses = {
        "one address": itertools.repeat(ctypes.addressof(zeros[0])),
        "wrong addresses": itertools.count(8, 8),
        "other values": map(ctypes.addressof, zeros),
    }[kind]

    class Options(float):
        """A float's bits lie where a pybind11 object has the address of its value."""

        timeout = None

        def __new__(cls):
            return super().__new__(cls, *struct.unpack("d", struct.pack("P", next(addresses))))

    assert option_offsets(Options) is None
