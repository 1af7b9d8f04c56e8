"""Runs the tests that have the `ranks` marker.

Read `_caller.py` first. It runs in the pytest that the user started, and turns the setup, call and teardown
of a test into steps on a pool. `_rank.py` runs a second pytest session inside each rank, which does those
phases.

Fixtures and test bodies run only in the ranks. Selecting tests and reporting them happens only in the caller.
"""
