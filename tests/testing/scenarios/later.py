"""Runs after features.py, to show when the fixtures of that module end."""

import pytest


@pytest.mark.ranks(2, backend="gloo")
def test_later_module(note):
    note("later")
