"""The link over which one keeper copies snapshots from another."""

import contextlib
import random
import socket
import time

import pytest
import zmq
from msgspec import msgpack
from waiting import until
from zmq.utils.monitor import recv_monitor_message

from hangless.recovery.keeper import _mirror
from hangless.recovery.keeper._mirror import MirrorClient, MirrorServer, endpoint_of
from hangless.recovery.keeper._slots import CHUNK_SIZE, Slots, SnapshotId
from hangless.system._background import CancelledError
from hangless.system._curve import Keys, key_pair

SECRET = "the job's secret"
SNAPSHOT = SnapshotId(7, False, "lineage", "attempt")
RANK = 3
LIMIT_MS = 30_000


class Link:
    """A server on loopback, and a client that has its keys."""

    def __init__(self, cleanup):
        self.slots = Slots()
        cleanup.callback(self.slots.drop_all_but, ())
        listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = endpoint_of(listener)
        self.server = cleanup.enter_context(contextlib.closing(MirrorServer(listener, SECRET, self.slots)))
        self.client = cleanup.enter_context(contextlib.closing(MirrorClient(self.endpoint, SECRET)))

    def hold(self, size):
        data = random.Random(size).randbytes(size)
        slot = self.slots.vacate(RANK, None)
        self.slots.write(RANK, slot, 0, data)
        self.slots.mark(RANK, slot, SNAPSHOT, size)
        return data

    def fetch(self, rank=RANK, snapshot=SNAPSHOT):
        return b"".join(self.client.chunks(rank, snapshot, time.sleep))


@pytest.fixture
def link():
    with contextlib.ExitStack() as cleanup:
        yield Link(cleanup)


@pytest.fixture
def caller():
    """A bare socket, which has no keys yet."""
    context = zmq.Context()
    yield context.socket(zmq.DEALER)
    context.destroy(linger=0)


def test_parts_of_any_size_arrive_whole_over_one_connection(link):
    for size in (5 * CHUNK_SIZE + 1, 1, CHUNK_SIZE, CHUNK_SIZE - 1, 2 * CHUNK_SIZE):
        data = link.hold(size)
        is_same = link.fetch() == data  # Pytest would take minutes to show a difference.
        assert is_same, size


@pytest.mark.parametrize(
    ("rank", "snapshot"),
    [
        (0, SNAPSHOT),
        (RANK, SnapshotId(8, False, "lineage", "attempt")),
        (RANK, SnapshotId(7, False, "lineage", "other")),
    ],
    ids=["rank", "step", "attempt"],
)
def test_a_part_that_is_not_held_is_an_error(link, rank, snapshot):
    link.hold(100)
    with pytest.raises(OSError, match=f"does not hold the snapshot of rank {rank}"):
        link.fetch(rank, snapshot)


def test_a_part_that_goes_during_the_copy_is_an_error(link):
    link.hold(3 * CHUNK_SIZE)
    chunks = link.client.chunks(RANK, SNAPSHOT, time.sleep)
    next(chunks)
    link.slots.vacate(RANK, None)
    with pytest.raises(OSError, match="does not hold"):
        list(chunks)


@pytest.mark.parametrize("keys", ["none", "another job's", "only the server's public key"])
def test_a_stranger_gets_nothing(link, caller, keys):
    data = link.hold(100)
    if keys != "none":
        Keys("another secret", "mirror").secure_caller(caller)
    if keys == "only the server's public key":
        caller.curve_serverkey = key_pair(SECRET, "mirror server")[0]
    with caller.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as events:
        caller.connect(link.endpoint)
        with contextlib.suppress(zmq.Again):  # It may have been turned away already.
            caller.send(msgpack.encode([RANK, SNAPSHOT, 0]), zmq.NOBLOCK)
        assert events.poll(LIMIT_MS)
        assert recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
        caller.disable_monitor()
    assert link.fetch() == data
    assert not caller.poll(0)


@pytest.mark.parametrize(
    "request_",
    [b"", b"\xc1", msgpack.encode([RANK, SNAPSHOT, -1]), msgpack.encode([RANK, SNAPSHOT, 2**64 - 1])],
    ids=["empty", "not msgpack", "negative offset", "huge offset"],
)
def test_a_bad_request_gets_no_bytes_and_leaves_the_server_running(link, caller, request_):
    data = link.hold(100)
    Keys(SECRET, "mirror").secure_caller(caller)
    caller.connect(link.endpoint)
    caller.send(request_)
    assert caller.poll(LIMIT_MS)
    assert caller.recv_multipart()[1] == b""
    assert link.fetch() == data


def test_a_client_knows_whether_it_is_connected_and_does_not_wait_for_good(link, monkeypatch):
    link.hold(100)
    until(lambda: link.client.is_connected)
    link.server.close()
    until(lambda: not link.client.is_connected)
    monkeypatch.setattr(_mirror, "_CONNECT_TIMEOUT", 0.2)
    with pytest.raises(TimeoutError, match="no connection"):
        link.fetch()


def test_a_wait_for_a_silent_host_can_be_cancelled():
    def cancel(seconds):
        raise CancelledError

    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        contextlib.closing(MirrorClient(endpoint_of(silent), SECRET)) as client,
        pytest.raises(CancelledError),
    ):
        next(client.chunks(RANK, SNAPSHOT, cancel))
