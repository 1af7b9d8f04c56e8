"""The end of a transfer that Gloo has begun. Closing the connection fails only those that it has not."""

import os
import signal
import threading
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import LIMIT, until

import hangless
from hangless.compat._backends import interrupt_transfer
from hangless.engines.multihost import _transport
from hangless.engines.multihost._spans import Span
from hangless.engines.multihost._transport import TransportError

RECEIVER, SENDER = 0, 1
FREE_TAG = 7
MORE_THAN_SOCKETS_HOLD = 2**27


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def begin_transfer(rank, aborter):
    """Each rank is stopped while the other moves its part, so the transfer begins and cannot end."""
    transport = dist.group.WORLD._group.engine.comm.transport
    data = torch.full([MORE_THAN_SOCKETS_HOLD], rank, dtype=torch.uint8)
    span = Span.at(data.data_ptr(), len(data))
    if rank == RECEIVER:
        transfer = transport.receive(SENDER, span, FREE_TAG)
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())  # After this, the sender's Gloo knows of the receive.
    if rank == RECEIVER:
        os.kill(os.getpid(), signal.SIGSTOP)
        until(lambda: data[0] == SENDER)
    else:
        until(lambda: is_stopped(pids[RECEIVER]))
        transfer = transport.send(RECEIVER, span, FREE_TAG)
        if aborter == RECEIVER:
            os.kill(os.getpid(), signal.SIGSTOP)
    return transport, transfer, data


def aborts_half_way(rank, aborter):
    transport, transfer, _data = begin_transfer(rank, aborter)
    aborting = threading.Thread(target=hangless.abort)
    aborting.start()
    with pytest.raises(TransportError, match="the group was stopped"):
        transport.wait(transfer)
    aborting.join()


@pytest.mark.integration
@pytest.mark.parametrize("aborter", [SENDER, RECEIVER], ids=["send", "receive"])
def test_an_abort_ends_the_wait_for_a_transfer_that_has_begun(jobs, aborter):
    ranks = jobs.start(aborts_half_way, 2, aborter, hosts="ab")
    if aborter == RECEIVER:
        until(lambda: is_stopped(ranks.pids[SENDER]))
        ranks.processes[RECEIVER].send_signal(signal.SIGCONT)
    [outcome] = ranks.wait(LIMIT, [aborter])
    assert outcome.exit_code == 0, outcome.traceback


def disconnects_twice(rank):
    transport, transfer, _data = begin_transfer(rank, SENDER)
    ctrl_c = mock.patch.object(_transport, "interrupt_transfer", side_effect=KeyboardInterrupt)
    with ctrl_c, pytest.raises(KeyboardInterrupt):
        transport.disconnect()
    transport.disconnect()
    with pytest.raises(TransportError, match="the group was stopped"):
        transport.wait(transfer)


def test_a_disconnect_that_was_cut_short_is_finished_by_the_next(jobs):
    [outcome] = jobs.run(disconnects_twice, 2, hosts="ab", ranks=[SENDER])
    assert outcome.exit_code == 0, outcome.traceback


def test_work_that_is_no_transfer_of_gloo_is_left_alone():
    work = dist.ProcessGroupGloo(dist.HashStore(), 0, 1).barrier()
    assert not interrupt_transfer(work)
    assert not interrupt_transfer(object())
    assert work.wait()
