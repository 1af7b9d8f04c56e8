"""Whatever is not a valid message from a monitor of this job is dropped without effect."""

import contextlib
import math
import socket

import pytest
import zmq
from fake_hosts import LIMIT, SECRET
from msgspec import msgpack

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset
from hangless.monitor.net._messages import GroupFailure, HostJoinRequest, RankJoinRequest
from hangless.monitor.net._packing import Packed, Packer
from hangless.record._snapshot import RankSnapshot
from hangless.record._verdict import Cause, Verdict
from hangless.system._curve import key_pair


def forged(culprit=0, padding=0):
    verdict = Verdict(Cause.ABORTED, (culprit,), "forged" + " " * padding)
    return wire.encode(wire.Commands(failures=(GroupFailure(verdict, {"world": 0}, (), False),)))


@contextlib.contextmanager
def caller(port, server=SECRET, own=SECRET):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.rcvtimeo = LIMIT * 1000
        if server:
            dealer.curve_serverkey = key_pair(server, "monitor server")[0]
            dealer.curve_publickey, dealer.curve_secretkey = key_pair(own, "monitor caller")
        with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
            dealer.connect(f"tcp://127.0.0.1:{port}")
            yield dealer, lambda: hang_ups.poll(LIMIT * 1000)


def assert_is_unharmed(job, monitors):
    job.do([0, 1], "call")
    job.ranks[2].process.kill()
    job.verdict([0, 1], "died", (2,))
    assert job.monitors("ab") == monitors


def test_a_monitor_of_this_job_is_obeyed(start):
    job = start("abc")
    with caller(job.ports["b"]) as (dealer, _):
        dealer.send(forged())
        assert job.verdict([1], "aborted", (0,)) == "forged"


def test_strangers_other_jobs_and_oversized_messages_are_cut_off(start):
    job = start("abc")
    monitors = job.monitors("ab")
    for keys in ({"server": None}, {"server": "other", "own": "other"}, {"own": "other"}):
        with caller(job.ports["b"], **keys) as (dealer, is_cut_off):
            dealer.send(forged())
            assert is_cut_off()
    with caller(job.ports["b"]) as (dealer, is_cut_off):
        dealer.send(forged(padding=wire.MAX_MESSAGE_BYTES))
        assert is_cut_off()
    with socket.create_connection(("127.0.0.1", job.ports["b"]), LIMIT) as plain:
        plain.sendall(b"GET / HTTP/1.0\r\n\r\n" * 10)
        with socket.create_connection(("127.0.0.1", job.ports["a"]), LIMIT):  # This one never speaks.
            assert_is_unharmed(job, monitors)


@pytest.mark.parametrize("host", "ab")
def test_malformed_and_absurd_messages_are_dropped(start, host):
    job = start("abc")
    monitors = job.monitors("ab")
    everyone = ((0, 3, 1),)
    thief = Host("x", "x", "127.0.0.1", 0, (2,))
    absurd = [
        wire.SnapshotRequest(1, Offset(math.nan, math.nan)),
        wire.SnapshotRequest(1, Offset(1, 0)),
        wire.SnapshotRequest(1, Offset(0, 0), history=-1),
        wire.Heartbeat(thief, 1.0, None, wire.ClusterState(), is_coordinator=True),
        wire.Heartbeat(
            Host("x", "x", "127.0.0.1", 0, (-1,)), 1.0, None, wire.ClusterState(), is_coordinator=True
        ),
        wire.Heartbeat(
            Host("x", "x", "127.0.0.1", 0, ()), 1.0, None, wire.ClusterState(), is_coordinator=True
        ),
        wire.Commands(dead=((0, 2**62, 1),)),
        wire.Commands(dead=((0, 1, 0),)),
        wire.Commands(inspect=(99,)),
        wire.Commands(stop=wire.Stop((), 0.0, Verdict(Cause.ABSENT, (99,), "forged"))),
        wire.FinalSnapshots(thief, Packer().pack([RankSnapshot(2)])),
        wire.FinalSnapshots(thief, Packed()),
        wire.JobEnded(),
        wire.News(wire.Urgency.HIGH),
        HostJoinRequest("world", (), 1.0, ()),
        HostJoinRequest("world", everyone, math.nan, ()),
        HostJoinRequest("world", everyone, 1.0, (RankJoinRequest(0, (2**20, 0), ()),)),
    ]
    malformed = [b"", b"\xc1", b"\x91" * 100_000, forged()[:-1], msgpack.encode({"type": "Ask"}), forged(99)]
    with caller(job.ports[host]) as (dealer, _):
        for data in (*map(wire.encode, absurd), *malformed):
            dealer.send(data)
        dealer.send_multipart([forged(), forged()])
        dealer.send(wire.encode(wire.SnapshotRequest(7, Offset(0, 0))))
        assert wire.decode_answer(dealer.recv(), 3).round == 7
    assert_is_unharmed(job, monitors)
