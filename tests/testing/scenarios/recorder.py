"""Becomes the scenarios' conftest.py, and writes their reports and notes to files for the outer test."""

import json
import os
import sys

import pytest


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" in os.environ or "torch" in sys.modules or hasattr(report, "context"):
        return  # Only the controller records, and only as long as nothing has made it import torch.
    outcome = "x" + report.outcome if hasattr(report, "wasxfail") else report.outcome
    fields = {
        "outcome": outcome,
        "text": report.longreprtext,
        "sections": dict(report.sections),
        "seconds": report.duration,
    }
    with open("reports", "a") as file:
        print(json.dumps([[report.nodeid.rpartition("::")[2], report.when], fields]), file=file)


@pytest.fixture(scope="session")
def note():
    import torch.distributed as dist

    rank = dist.get_rank()

    def write(text):
        with open("notes", "a") as file:
            file.write(f"{text} {rank}\n")

    yield write
    write("session ends")
