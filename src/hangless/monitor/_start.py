"""Starts a monitor, and is the first thing that it runs."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from importlib.util import find_spec

import msgspec

from hangless.monitor._protocol import JobInfo

# The first fork comes before any import, so that the rank can collect its child at once. The monitor
# is then nobody's child: a program that waits for or kills its children does not meet it.
_PROGRAM = """\
import os, sys
if os.fork(): os._exit(0)
sys.path[:] = [folder for folder in sys.path if folder] + sys.argv[3:]
from hangless.monitor._start import main
main()
"""


def start_monitor(listener: socket.socket, job: JobInfo) -> subprocess.Popen[bytes]:
    """Ranks can connect at once: what they send waits in the socket until the monitor is up."""
    specs = (find_spec(package) for package in ("hangless", "msgspec", "psutil", "zmq"))
    homes = [os.path.dirname(os.path.dirname(spec.origin)) for spec in specs if spec and spec.origin]
    arguments = [str(listener.fileno()), msgspec.json.encode(job).decode(), *dict.fromkeys(homes)]
    return subprocess.Popen(
        [sys.executable, "-S", "-c", _PROGRAM, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        cwd="/",
        env={
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONINSPECT")
        },
        start_new_session=True,  # Launchers kill whole process groups.
    )


def main() -> None:
    from hangless.monitor._server import Server

    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)
    Server(listener, msgspec.json.decode(sys.argv[2], type=JobInfo)).serve()
    os._exit(0)
