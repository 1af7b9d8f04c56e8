"""Each test here fails in its own way, so each also shows that the one before did it no harm."""

import ctypes
import logging
import os
import signal
import time

import pytest

BACKEND = os.environ["SCENARIO_BACKEND"]
pytestmark = pytest.mark.ranks(2, backend=BACKEND)
short_timeout = pytest.mark.ranks(2, backend=BACKEND, timeout=1)


@pytest.fixture
def dist():
    import torch.distributed

    return torch.distributed


@pytest.fixture
def resource(dist, note):
    dist.barrier()
    yield
    note("resource freed")


@pytest.mark.ranks(3, backend=BACKEND)
def test_assertion(dist, resource):
    print("hello from", dist.get_rank())
    logging.getLogger("app").warning("logged")
    assert [dist.get_rank()] != [1]
    dist.barrier()


@short_timeout
def test_hang(dist):
    group = dist.new_group()
    time.sleep(100 * dist.get_rank())
    dist.barrier(group)


@short_timeout
def test_frozen(dist):
    if dist.get_rank() == 0:
        signal.raise_signal(signal.SIGSTOP)
    ctypes.PyDLL(None).sleep(100)  # Holds the GIL.


def test_crash(dist):
    if dist.get_rank() == 1:
        ctypes.string_at(0)
    dist.barrier()


@pytest.fixture
def broken_setup(dist):
    assert dist.get_rank() == 1, "no setup"


def test_setup_error(broken_setup):
    pass


@pytest.fixture
def broken_teardown(dist):
    yield
    assert dist.get_rank() == 0, "no teardown"


def test_teardown_error(broken_teardown):
    pass


def test_one_rank_skips(dist):
    if dist.get_rank() == 1:
        pytest.skip("not here")
    dist.barrier()


@pytest.mark.xfail(raises=KeyError, strict=True)
def test_expected(dist):
    if dist.get_rank() == 1:
        raise KeyError


@pytest.mark.xfail(raises=KeyError)
def test_other_than_expected():
    raise ValueError


def test_unexpected_pass(request):
    request.applymarker(pytest.mark.xfail(strict=True))


@pytest.mark.skipif(BACKEND != "hangless", reason="only hangless knows who waits for whom")
@pytest.mark.ranks(3, backend=BACKEND, timeout=600)
def test_lone_barrier(dist):
    if dist.get_rank() == 0:
        dist.barrier()


def test_last(dist, note):
    dist.barrier()
