"""A group with Gloo and the newer NCCL backend has one count, which watch mode takes apart."""

import pytest

from hangless.compat._recorder import UnwatchableError
from hangless.importers.flight_recorder._format import Entry
from hangless.watch._shared_count import count_apart


def numbered_apart(order):
    """`order` has a letter for each call: g on the GPU, c on the CPU, and m for a message on the CPU."""
    names = {"g": "nccl2:all_reduce", "c": "gloo:barrier", "m": "gloo:send 0->1"}
    entries, count = {letter: [] for letter in names}, 0
    for letter in order:
        count += letter != "m"
        entries[letter].append(Entry(profiling_name=names[letter], collective_seq_id=count))
    count_apart(entries["c"] + entries["m"], entries["g"], lacks_some_on_cpu=False)
    return [[entry.collective_seq_id for entry in entries[letter]] for letter in "gc"]


@pytest.mark.parametrize("order", ["gggcc", "ccggg", "gcgcg", "mgcmgmgc"])
def test_the_numbers_do_not_depend_on_how_the_calls_interleave(order):
    assert numbered_apart(order) == [[1, 2, 3], [1, 2]]


def test_it_gives_up_once_calls_on_the_cpu_are_lost():
    with pytest.raises(UnwatchableError, match="Give each backend a group of its own"):
        count_apart([], [], lacks_some_on_cpu=True)
