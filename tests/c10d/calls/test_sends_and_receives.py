"""Sends and receives: order, tags, any source, and batches."""

import random

import pytest
import torch
import torch.distributed as dist
from c10d.calls.local_reference import assert_same_bits, values
from c10d.calls.seeded_calls import Case, run_a_mix

import hangless

pytestmark = pytest.mark.ranks(3)
# With the offer, in one packet, and longer than the ring.
COUNTS = [5, 5000, 200_000]


def message(count, *seed):
    return values(count, torch.float32, *seed)


def neighbours():
    return (dist.get_rank() - 1) % 3, dist.get_rank(), (dist.get_rank() + 1) % 3


@pytest.mark.integration
def test_blocking_calls_pass_a_message_round():
    left, rank, right = neighbours()
    for count in COUNTS:
        tensor = message(count, rank)
        if rank == 0:
            dist.send(tensor, right)
            tensor.zero_()
        assert dist.recv(tensor, left) == left
        if rank != 0:
            dist.send(tensor, right)
        assert_same_bits(tensor, message(count, 0))


def test_tags_match_in_any_order():
    left, rank, right = neighbours()
    tags = [*range(20), 2**31 - 1]
    sends = [dist.isend(message(COUNTS[tag % 3], rank, tag), right, tag=tag) for tag in tags]
    for tag in random.Random(rank).sample(tags, len(tags)):
        tensor = torch.empty(COUNTS[tag % 3])
        dist.recv(tensor, left, tag=tag)
        assert_same_bits(tensor, message(len(tensor), left, tag), tag)
    assert all(send.wait() for send in sends)


def test_one_tag_keeps_its_order():
    left, rank, right = neighbours()
    counts = random.Random(0).choices(COUNTS, k=20)
    tensors = [torch.empty(count) for count in counts]
    works = [dist.irecv(tensor, left) for tensor in tensors[:10]]
    works += [dist.isend(message(count, rank, index), right) for index, count in enumerate(counts)]
    works += [dist.irecv(tensor, left) for tensor in tensors[10:]]
    assert all(work.wait() for work in reversed(works))
    for index, tensor in enumerate(tensors):
        assert_same_bits(tensor, message(len(tensor), left, index), index)


@pytest.mark.integration
def test_any_source():
    for count in COUNTS:
        if dist.get_rank() != 1:
            dist.send(message(count, dist.get_rank()), 1, tag=count)
            continue
        first, second = torch.empty(count), torch.empty(count)
        work = dist.irecv(first, tag=count)
        source = dist.recv(second, tag=count)
        work.wait()
        assert {work._source_rank(), source} == {0, 2}
        assert_same_bits(first, message(count, 2 - source))
        assert_same_bits(second, message(count, source))


def test_a_receive_may_have_room_to_spare():
    left, rank, right = neighbours()
    for count in (0, *COUNTS):
        tensor = message(count + 7, 9)
        send = dist.isend(message(count, rank), right)
        dist.recv(tensor, left)
        send.wait()
        assert_same_bits(tensor, torch.cat([message(count, left), message(count + 7, 9)[count:]]))


def test_a_send_completes_only_once_it_is_matched():
    left, rank, right = neighbours()
    send = dist.isend(message(1, rank), right)
    dist.barrier()
    assert not send.is_completed()
    dist.barrier()
    dist.recv(torch.empty(1), left)
    send.wait()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_waiting_message_holds_up_nothing():
    left, rank, right = neighbours()
    tensor = torch.empty(COUNTS[-1])
    send = dist.isend(message(len(tensor), rank), right, tag=1)
    receive = dist.irecv(torch.empty(1), tag=2)
    run_a_mix(2, 20)
    dist.recv(tensor, left, tag=1)
    dist.send(message(1, rank), right, tag=2)
    assert send.wait() and receive.wait()
    assert_same_bits(tensor, message(len(tensor), left))


def test_more_calls_outstanding_than_the_ledger_holds():
    left, rank, right = neighbours()
    calls = hangless.get_options().buffer_size + 500
    case = Case(3, calls * 3)
    sent, received, totals = case.values(rank), torch.empty(case.count), case.values(rank)
    works = [dist.isend(part, right, tag=tag) for tag, part in enumerate(sent.split(3))]
    # Rank 0 holds the others' collectives back until all of them are issued.
    if rank == 0:
        for source in (1, 2):
            dist.recv(torch.empty(0), source, tag=calls)
    works += [dist.all_reduce(part, async_op=True) for part in totals.split(3)]
    if rank != 0:
        dist.send(torch.empty(0), 0, tag=calls)
    parts = received.split(3)
    works += [dist.irecv(parts[tag], left, tag=tag) for tag in reversed(range(calls))]
    assert all(work.wait() for work in works)
    assert_same_bits(received, case.values(left))
    assert_same_bits(totals, case.reduced())


def test_sends_and_receives_in_a_coalescing_manager():
    left, rank, right = neighbours()
    for asynchronous in (False, True):
        tensor = torch.empty(5000)
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=asynchronous) as manager:
            dist.isend(message(5000, rank), right)
            dist.irecv(tensor, left)
        manager.wait()
        assert_same_bits(tensor, message(5000, left))
