"""Which launcher publishes an event when the store ends, stalls or is asked late."""

import os
import signal
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from hangless.cli.run._speaker import Speaker
from hangless.compat._rendezvous import Placement

SERVER = """
import socket, sys
import torch.distributed as dist
listener = socket.create_server(("127.0.0.1", 0))
address = listener.getsockname()
store = dist.TCPStore(*address, None, True, master_listen_fd=listener.detach())
print(address[1], flush=True)
sys.stdin.read()
"""
# For this long, torch tries again to connect. It is longer than a launcher waits.
TORCHS_TIMEOUT = timedelta(seconds=4)


class FirstLauncher:
    """A process with the job's store."""

    def __init__(self, process):
        self.process = process
        self._address = ("127.0.0.1", int(process.stdout.readline()))

    def connect(self):
        return dist.TCPStore(*self._address, timeout=TORCHS_TIMEOUT)

    def speaker(self, host_index, after_probe=lambda: None):
        """The `Speaker` of one of three hosts. `after_probe` runs when it has found the store listening."""

        def probe():
            socket.create_connection(self._address).close()
            after_probe()

        placement = Placement(self.connect(), host_index, 3, (host_index,), 3, None)
        return Speaker(placement, "1", SimpleNamespace(probe_store=probe, has_store=host_index == 0))

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def end(self):
        self.process.kill()
        self.process.wait()


def join_all_but(threads):
    for left_behind in set(threading.enumerate()) - threads:
        left_behind.join()


@pytest.fixture
def first():
    threads = set(threading.enumerate())
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            yield FirstLauncher(process)
        finally:
            process.kill()
    join_all_but(threads)


@pytest.mark.parametrize("is_about_store", [False, True])
def test_a_store_that_ends_during_a_request_is_not_taken_for_lost(first, is_about_store):
    speaker = first.speaker(1, after_probe=first.end)
    assert speaker.claim("verdict", is_about_store=is_about_store) is is_about_store


def test_the_second_launcher_publishes_if_the_store_listens_and_does_not_answer(first):
    speaker = first.speaker(1, after_probe=first.stop)
    assert speaker.claim("verdict")


def test_a_request_that_was_given_up_leaves_the_event_to_another_launcher(first):
    threads = set(threading.enumerate())
    may_go_on = threading.Event()
    assert not first.speaker(2, after_probe=may_go_on.wait).claim("verdict")
    may_go_on.set()
    join_all_but(threads)
    assert first.speaker(1).claim("verdict")


def test_the_launcher_with_the_store_stops_waiting_for_one_that_never_asks(first):
    speaker = first.speaker(0)
    assert speaker.claim("verdict")
    speaker.await_others()
    assert not first.speaker(1).claim("verdict")
