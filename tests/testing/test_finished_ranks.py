"""A rank that waits for one that has finished the test is told at once, unless its wait can still end."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from next_steps import assert_ends_with_next_step

import hangless
from hangless.testing import plant

# Far beyond the limit of pytest-timeout, so that a verdict which comes only at the timeout fails its test.
NEVER = 3600
SEVERAL_CHECKS = 1.0
pytestmark = pytest.mark.ranks(2, timeout=NEVER)


def is_told(call, culprits, what="the test"):
    with pytest.raises(hangless.CollectiveError, match=f"finished {what} while others waited") as caught:
        call()
    assert (caught.value.verdict.cause, caught.value.verdict.culprits) == ("absent", culprits)
    assert_ends_with_next_step(str(caught.value))


CALLS = {
    "receive": lambda: dist.recv(torch.zeros(1), 1),
    "receive from anyone": lambda: dist.recv(torch.zeros(1)),
    "future": lambda: dist.all_reduce(torch.zeros(1), async_op=True).get_future().wait(),
    "new group": dist.new_group,
}


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_wait_is_told(name):
    if dist.get_rank() == 0:
        is_told(CALLS[name], (1,))


@pytest.fixture
def lone_setup():
    if dist.get_rank() == 1:
        is_told(dist.barrier, (0,), "the test's setup")


def test_a_fixture_is_told(lone_setup):
    """The fixture has the assertions."""


@pytest.mark.ranks(3, timeout=NEVER)
def test_ranks_have_their_new_numbers_after_a_shrink():
    plant("died", rank=0)
    with pytest.raises(hangless.CollectiveError):
        dist.barrier()
    hangless.shrink()
    if dist.get_rank() == 1:
        is_told(dist.barrier, (0,))


@pytest.mark.ranks(3, timeout=NEVER)
def test_waits_that_need_no_finished_rank_go_on():
    received = torch.zeros(1)
    if dist.get_rank() == 0:
        assert dist.recv(received) == 1
    elif dist.get_rank() == 1:
        time.sleep(SEVERAL_CHECKS)
        dist.send(received, 0)


@pytest.fixture
def threads():
    started = []

    def start(target, *args):
        started.append(threading.Thread(target=target, args=args))
        started[-1].start()

    yield start
    for thread in started:
        thread.join()


def test_a_finished_ranks_thread_may_still_make_the_call(threads):
    def late_barrier():
        time.sleep(SEVERAL_CHECKS)
        dist.barrier()

    if dist.get_rank() == 1:
        threads(late_barrier)
    else:
        dist.barrier()


@pytest.fixture
def listener(threads):
    """Rank 0 listens on a thread until rank 1's teardown sends to it."""
    received = torch.zeros(1)
    if dist.get_rank() == 0:
        threads(dist.recv, received, 1)
    yield
    if dist.get_rank() == 1:
        dist.send(torch.ones(1), 0)
    dist.barrier()


def test_waits_that_the_test_can_outlast_go_on(listener):
    if dist.get_rank() == 0:
        time.sleep(SEVERAL_CHECKS / 2)
        work = dist.irecv(torch.zeros(1), 1, tag=5)
        with pytest.raises(dist.DistBackendError, match="still pending"):
            work.wait(timedelta(seconds=SEVERAL_CHECKS))
