"""Starts a monitor's process, and is the first module that this process runs.

`hangless status` finds the monitors of any release by this module's name in their command lines.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from importlib.util import find_spec

import msgspec

from hangless.monitor._protocol import JobInfo

# The monitor's program. It forks before any slow import, so that the rank can collect its child at once.
# The monitor is then not the rank's child, and a program that waits for or kills its children does not
# meet it. The arguments are the listener's descriptor, the job as JSON, and folders to import from.
_PROGRAM = """\
import os, sys
if os.fork(): os._exit(0)
sys.path[:] = [folder for folder in sys.path if folder] + sys.argv[3:]
from hangless.monitor._start import main
main()
"""


def start_monitor(listener: socket.socket, job: JobInfo) -> subprocess.Popen[bytes]:
    """Starts a monitor on a listening socket, and returns a short-lived child for the caller to collect.

    Ranks can connect at once: what they send waits in the socket until the monitor is up.
    """
    # With -S, no start-up hook of the user's environment runs, but site-packages is not searched either.
    specs = (find_spec(package) for package in ("hangless", "msgspec", "psutil", "zmq"))
    folders = [os.path.dirname(os.path.dirname(spec.origin)) for spec in specs if spec and spec.origin]
    arguments = [str(listener.fileno()), msgspec.json.encode(job).decode(), *dict.fromkeys(folders)]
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
    """Runs the monitor, in its own process."""
    from hangless.monitor._server import Server  # Here, since every rank imports this module.

    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)
    Server(listener, msgspec.json.decode(sys.argv[2], type=JobInfo)).serve()
    os._exit(0)  # Without the interpreter's clean-up: threads may still be reading stacks.
