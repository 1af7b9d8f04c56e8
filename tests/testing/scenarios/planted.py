"""Imports torch only inside the tests, so that the recorder records."""

import pytest

import hangless.testing

pytestmark = pytest.mark.ranks(2)


def barrier():
    import torch.distributed as dist

    dist.barrier()


def rank():
    import torch.distributed as dist

    return dist.get_rank()


def test_too_late():
    hangless.testing.plant("died", rank=1, operation=2)
    barrier()


def test_only_on_another_rank():
    if rank() == 0:
        hangless.testing.plant("exited", rank=1)
    barrier()


@pytest.fixture
def skips_after_planting():
    hangless.testing.plant("died", rank=1)
    if rank() == 0:
        pytest.skip("not here")


def test_skipped(skips_after_planting):
    pass


def test_next():
    barrier()


def test_unhandled():
    hangless.testing.plant("raised", rank=0)
    barrier()


@pytest.mark.ranks(1)
def test_nobody_left():
    hangless.testing.plant("died", rank=0)
    barrier()


@pytest.mark.ranks(2, timeout=1)
def test_frozen_outlasts_the_timeout():
    hangless.testing.plant("frozen", rank=0)
    with pytest.raises(hangless.CollectiveError):
        barrier()


class Recovery(hangless.testing.RanksTestCase):
    def test_1_lost(self):
        hangless.testing.plant("died", rank=0)
        self.assertRaises(hangless.CollectiveError, barrier)

    def test_2_unfired(self):
        hangless.testing.plant("aborted", rank=0)
