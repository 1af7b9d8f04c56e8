"""The comparison with the stock backend, tried on programs that are wrong on purpose. These need no GPU."""

import os
import time

import pytest
import torch
from jobs import LONG
from program_jobs import TAKEOVER, WATCH, Programs


def failure_of(jobs, folder, program, **options):
    with pytest.raises(pytest.fail.Exception) as failure:
        Programs(jobs, torch.device("cpu"), folder).compare(program, **options)
    return str(failure.value)


def has_a_mistake(rank, device):
    if rank == 0:
        time.sleep(LONG)
    raise ZeroDivisionError("a mistake in the program")


def test_a_failure_on_stock_is_reported_as_that(jobs, tmp_path):
    message = failure_of(jobs, tmp_path, has_a_mistake)
    assert message.startswith("FAILS ON STOCK, so hangless was not tried: rank 1 raised ZeroDivisionError")


def hangs(rank, device):
    time.sleep(LONG)


def test_a_job_that_hangs_is_ended(jobs, tmp_path):
    assert "it still ran after 1 s" in failure_of(jobs, tmp_path, hangs, limit=1)


def misbehaves_in_each_mode(rank, device):
    print("/home/hangless/train.py:1: a path is no message of ours")
    if "HANGLESS_WATCH" in os.environ:
        print("hangless: a remark")
    return {"sum": torch.tensor([1.0, 2.001 if "HANGLESS_TAKEOVER" in os.environ else 2.0])}


def test_each_mode_that_differs_or_prints_is_reported(jobs, tmp_path):
    message = failure_of(jobs, tmp_path, misbehaves_in_each_mode)
    assert message.startswith(f"passes on stock, but fails under {TAKEOVER}, {WATCH}: ")
    assert "result of rank[1]['sum'][1] is 2.00" in message and "hangless: a remark" in message
