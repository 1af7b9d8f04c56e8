"""The first cases of `make fuzz`."""

from fuzz.fuzz_explain import fuzz


def test_damaged_input_is_explained_or_refused():
    assert fuzz([*range(150), 1332]) == 151  # The last has a lone surrogate.
