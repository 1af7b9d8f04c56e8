"""pytest's features, on a backend that does not matter to them."""

import sys
import time
import warnings

import pytest

pytestmark = pytest.mark.ranks(2, backend="gloo")


@pytest.fixture(scope="module")
def per_module(note):
    note("module starts")
    yield
    note("module ends")


@pytest.mark.parametrize("word", ["a", "b"])
def test_fixtures(word, per_module, note):
    assert "colorsys" in sys.modules
    print("word", word)  # Only ranks run this line.
    note(word)


@pytest.mark.filterwarnings("default")
def test_warning():
    warnings.warn("seen in a rank", stacklevel=1)


@pytest.mark.skip(reason="marked")
def test_marked_skip():
    raise AssertionError


def test_skip():
    pytest.skip("called")


@pytest.mark.parametrize(
    "_",
    [
        pytest.param(0, marks=pytest.mark.ranks(), id="none"),
        pytest.param(0, marks=pytest.mark.ranks(0), id="zero"),
        pytest.param(0, marks=pytest.mark.ranks([2, 4]), id="list"),
        pytest.param(0, marks=pytest.mark.ranks(2, 4), id="two"),
        pytest.param(0, marks=pytest.mark.ranks(2, timout=1), id="typo"),
        pytest.param(0, marks=pytest.mark.ranks(2, timeout="1"), id="timeout"),
        pytest.param(0, marks=pytest.mark.ranks(2, backend=None), id="backend"),
        pytest.param(0, marks=pytest.mark.ranks(1, backend="glue"), id="unknown"),
    ],
)
def test_bad_marker(_):
    pass


def test_subtests(subtests):
    with subtests.test("inner"):
        assert len("ab") == 3


@pytest.mark.ranks(1, backend="gloo")
def test_other_pool_comes_last():
    pass


def test_deselected(note):
    note("asleep")
    time.sleep(100)
