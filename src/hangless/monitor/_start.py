"""Starts a monitor's process, and is the first module that this process runs.

`hangless status` finds the monitors of any release by this module's name in their command lines.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec

from hangless.monitor._heartbeat import PID_OFFSET
from hangless.monitor._protocol import JobInfo
from hangless.record._event_settings import EventSettings
from hangless.system._json import from_json, to_json

# The monitor's program. It forks before any slow import, so that the rank can collect its child at once.
# The monitor is then not the rank's child, and a program that waits for or kills its children does not
# meet it. The arguments are the listener's descriptor, the job as JSON, and folders to import from.
# The parent notes the pid, so that a monitor can be replaced even if it is stopped while it starts.
_PROGRAM = f"""\
import os, sys
if pid := os.fork():
    try: os.pwrite(0, pid.to_bytes(8, "little"), {PID_OFFSET})
    finally: os._exit(0)
sys.path[:] = [folder for folder in sys.path if folder] + sys.argv[3:]
from hangless.monitor._start import main
main()
"""


def start_monitor(
    listener: socket.socket, job: JobInfo, heartbeat_fd: int, events: EventSettings
) -> subprocess.Popen[bytes]:
    """Starts a monitor on a listening socket, and returns a short-lived child for the caller to collect.

    Ranks can connect at once: what they send waits in the socket until the monitor is up.
    """
    # With -S, no start-up hook of the user's environment runs, but site-packages is not searched either.
    specs = (find_spec(package) for package in ("hangless", "msgspec", "psutil", "zmq"))
    folders = [os.path.dirname(os.path.dirname(spec.origin)) for spec in specs if spec and spec.origin]
    arguments = [str(listener.fileno()), to_json(job), *dict.fromkeys(folders)]
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONINSPECT")}
    return subprocess.Popen(
        [sys.executable, "-S", "-c", _PROGRAM, *arguments],
        stdin=heartbeat_fd,
        stdout=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        cwd="/",
        env=kept | events.as_variables(),
        start_new_session=True,  # Launchers kill whole process groups.
    )


def main() -> None:
    """Runs the monitor, in its own process."""
    job = from_json(sys.argv[2], JobInfo)
    if job.ends_with_ranks:  # Some clusters signal all of a step's processes. A hook would inherit SIG_IGN.
        signal.signal(signal.SIGTERM, lambda number, frame: None)
    from hangless.monitor._server import Server  # Here, since every rank imports this module.

    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)
    Server(listener, job, EventSettings.inherited()).serve()
    os._exit(0)  # Without the interpreter's clean-up: threads may still be reading stacks.
