"""A launcher whose request fails tells a store that has ended from one that is lost."""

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

    def second_speaker(self, after_probe):
        """The `Speaker` of the other launcher. `after_probe` runs when it has found the store listening."""

        def probe():
            socket.create_connection(self._address).close()
            after_probe()

        store = dist.TCPStore(*self._address, timeout=TORCHS_TIMEOUT)
        return Speaker(Placement(store, 1, 2, (1,), 2, None), "1", SimpleNamespace(probe_store=probe))

    def end(self):
        self.process.kill()
        self.process.wait()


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
    for left_behind in set(threading.enumerate()) - threads:
        left_behind.join()


@pytest.mark.parametrize("is_about_store", [False, True])
def test_a_store_that_ends_during_a_request_is_not_taken_for_lost(first, is_about_store):
    speaker = first.second_speaker(after_probe=first.end)
    assert speaker.claim("verdict", is_about_store=is_about_store) is is_about_store


def test_the_second_launcher_publishes_if_the_store_listens_and_does_not_answer(first):
    speaker = first.second_speaker(after_probe=lambda: first.process.send_signal(signal.SIGSTOP))
    assert speaker.claim("verdict")
