"""The choice between ordinary and streaming stores follows their times, here those of a fake clock."""

import ctypes
import platform
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has streaming stores")
HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


@pytest.fixture
def send_piece(tmp_path):
    library = tmp_path / "stores.so"
    sources = [HERE / "stores_on_a_fake_clock.c", CSRC / "stores.c", CSRC / "view.c"]
    options = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-Dclock_gettime=fake_clock", f"-I{CSRC}"]
    subprocess.run(["cc", *options, *sources, "-o", library], check=True, timeout=60)
    return ctypes.CDLL(library).send_piece


def streamed_of(pieces, send_piece, if_cached, if_streamed):
    return sum(send_piece(if_cached, if_streamed) for _ in range(pieces))


def test_it_follows_the_faster_kind_within_150_pieces_and_then_makes_few_trials(send_piece):
    for _ in range(2):
        streamed_of(150, send_piece, 3000, 1000)
        assert streamed_of(1270, send_piece, 3000, 1000) == 1260
        streamed_of(150, send_piece, 500, 1000)
        assert streamed_of(1270, send_piece, 500, 1000) == 10


def test_a_small_gain_changes_nothing(send_piece):
    assert streamed_of(1270, send_piece, 1000, 900) == 10


def test_one_interrupted_piece_before_a_trial_changes_nothing(send_piece):
    streamed_of(125, send_piece, 500, 1000)
    assert not send_piece(1_000_000, 1000)
    assert send_piece(500, 1000)
    streamed_of(5, send_piece, 500, 1000)
    assert streamed_of(1270, send_piece, 500, 1000) == 10
