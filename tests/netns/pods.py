"""Runs a command as a container runtime would: as PID 1, with a /proc, a /dev and an /etc/hosts of its own.

A pod's network and name are those of a virtual host. When PID 1 ends, the kernel kills the rest of the pod.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from virtual_hosts import Network, obstacle
from waiting import until

# Seconds for a pod to end. It is below pytest's own limit.
_END_TIMEOUT = 90
# It mounts nothing unless it is PID 1 and has left the machine's mount namespace. The new /dev is filled
# before it covers the old one. As under a kubelet, the termination log is a file that is mounted there.
_SET_UP = """
set -e
test $$ = 1
test "$(readlink /proc/self/ns/mnt)" != "$1"
folder=$2
shift 2
mount -n -t tmpfs dev "$folder/dev"
for name in null zero full random urandom tty; do
    touch "$folder/dev/$name"
    mount -n --bind "/dev/$name" "$folder/dev/$name"
done
mkdir "$folder/dev/shm"
ln -s /proc/self/fd "$folder/dev/fd"
if test -e "$folder/termination-log"; then
    touch "$folder/dev/termination-log"
    mount -n --bind "$folder/termination-log" "$folder/dev/termination-log"
fi
mount -n --move "$folder/dev" /dev
mount -n --bind "$folder/hosts" /etc/hosts
exec "$@"
"""


class Pod:
    """One container. Its output and its termination log are files in `folder`."""

    def __init__(self, host, folder, command, cwd, env):
        self._folder = folder
        unshare = ["unshare", "--pid", "--kill-child", "--mount-proc", "--propagation=private"]
        set_up = ["sh", "-c", _SET_UP, "sh", os.readlink("/proc/self/ns/mnt"), folder]
        with (folder / "output").open("w") as output:
            self._runtime = subprocess.Popen(
                host.command(*unshare, *set_up, *command), cwd=cwd, env=env, stdout=output, stderr=output
            )

    @property
    def output(self):
        return (self._folder / "output").read_text()

    @property
    def termination_log(self):
        return (self._folder / "termination-log").read_bytes().decode()

    @property
    def pid_1(self):
        [process] = until(psutil.Process(self._runtime.pid).children)
        return process

    def processes(self):
        """All that are in the pod, zombies included."""
        return [self.pid_1, *self.pid_1.children(recursive=True)]

    def wait(self):
        """The container's exit status."""
        try:
            return self._runtime.wait(_END_TIMEOUT)
        except subprocess.TimeoutExpired:
            pytest.fail(f"the pod has not ended:\n{self.output}")

    def close(self):
        self._runtime.kill()
        self._runtime.wait()


class Cluster:
    """Starts pods, whose working directory is `folder`."""

    def __init__(self, folder, network, cleanup):
        self.folder = folder
        self._network = network
        self._cleanup = cleanup
        self._names = {}

    def add_hosts(self, *names):
        """Makes a host for each name, under which all pods then find it. The first part is its own name."""
        hosts = self._network.build(len(names))
        for host, name in zip(hosts, names, strict=True):
            host.run("hostname", name.partition(".")[0])
            self._names[host.address] = f"{name} {name.partition('.')[0]}"
        return hosts

    def start(self, *command, host=None, has_termination_log=True, **variables):
        host = host or self.add_hosts("pod")[0]
        folder = self.folder / host.name
        for name in ("dev", "tmp"):
            (folder / name).mkdir(parents=True)
        if has_termination_log:
            (folder / "termination-log").touch()
        names = {"127.0.0.1": "localhost"} | self._names
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for address, name in names.items()))
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "TMPDIR": str(folder / "tmp"),
            "HANGLESS_DIR": str(self.folder / "jobs"),
        }
        pod = Pod(host, folder, command, self.folder, env | variables)
        self._cleanup.callback(pod.close)
        return pod


@contextlib.contextmanager
def open_cluster(folder):
    """For a fixture. Without namespaces it skips the test, or fails it in CI."""
    if reason := obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(reason)
    with contextlib.closing(Network()) as network, contextlib.ExitStack() as cleanup:
        yield Cluster(folder, network, cleanup)
