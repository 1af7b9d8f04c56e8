"""Separate hosts on one machine: each has a network stack, a name and a monotonic clock of its own.

The hosts meet on a bridge inside one more set of namespaces. These tests run as root, so two rules keep
them from harming the machine:

- A command runs only in namespaces that were seen to differ from the machine's. The test process holds
  them open, so they depend on no other process, and no pid stands for them.
- A signal goes only to a process that carries its host's random mark, which `Host.command` and
  `Host.enter` hand out and descendants inherit. Sharing the host's namespaces is not enough.
"""

import contextlib
import ctypes
import functools
import os
import secrets
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

INTERFACE = "job0"
# A command that configures or inspects a host takes milliseconds. After this long it fails the test.
_COMMAND_TIMEOUT = 20
# Seconds ahead of the machine's clock. The first host is neither the earliest nor the latest.
_CLOCKS = (50_000, 0, 100_000)
_MARK_VARIABLE = "VIRTUAL_HOST_MARK"
# In hexadecimal, a mark must fit the 15 characters of a process's name.
_MARK_BYTES = 7


@dataclass(frozen=True, eq=False)
class Host:
    """One virtual host. It can be pickled, so that a rank can enter it."""

    name: str
    address: str
    # For each of nsenter's options, such as "net", the path of a descriptor that the test process holds.
    namespaces: dict[str, str]
    # What /proc/PID/ns/net links to for a process on this host.
    network_id: str
    mark: str

    def enter(self):
        """Moves this process, which must have one thread, onto the host."""
        for path in self.namespaces.values():
            with open(path) as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {path}")
        # /proc shows only the environment that a program started with. So this process and its forks
        # carry the mark as their name, and the programs that they start carry it as a variable.
        Path("/proc/self/comm").write_text(self.mark)
        os.environ[_MARK_VARIABLE] = self.mark

    def command(self, *words):
        """The command line that runs `words` on the host. nsenter runs nothing if it cannot get there."""
        options = [f"--{kind}={path}" for kind, path in self.namespaces.items()]
        return ["nsenter", *options, "env", f"{_MARK_VARIABLE}={self.mark}", *words]

    def run(self, *words, script=None):
        return _run(self.command(*words), script)

    def processes(self):
        """All processes in the host's network namespace, whoever started them. Only look at these."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self.network_id:
                    found.append(process)
        return found

    def kill(self):
        """Kills the processes that the test has put on this host, and their descendants."""
        self.send_signals(
            signal.SIGSTOP, signal.SIGKILL
        )  # All are stopped first, so that none sees another die.

    def send_signals(self, *numbers):
        """Sends each signal in turn to all the processes that `kill` would kill."""
        with contextlib.ExitStack() as descriptors:
            marked = []
            for process in self.processes():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    # An open /proc/PID is a pidfd. The mark is read and the signal is sent through the
                    # same one, so neither can reach a later process that gets this pid.
                    pidfd = os.open(f"/proc/{process.pid}", os.O_DIRECTORY)
                    descriptors.callback(os.close, pidfd)
                    if self._has_marked(pidfd):
                        marked.append(pidfd)
            for number in numbers:
                for pidfd in marked:
                    with contextlib.suppress(ProcessLookupError):
                        signal.pidfd_send_signal(pidfd, number)

    def block(self, ports, action="drop"):
        """Drops the TCP packets that arrive for these ports, as a firewall would, or rejects them."""
        rules = f"chain input {{ type filter hook input priority 0; tcp dport {ports} counter {action}; }}"
        self.run("nft", "-f", "-", script=f"table inet firewall {{\n{rules}\n}}\n")

    def _has_marked(self, pidfd):
        if _read_proc_file(pidfd, "comm") == f"{self.mark}\n":
            return True
        return f"{_MARK_VARIABLE}={self.mark}" in _read_proc_file(pidfd, "environ").split("\0")


class Network:
    """Some hosts, and the switch that joins them."""

    def __init__(self):
        self._cleanup = contextlib.ExitStack()
        self._switch = None
        self.hosts = []

    def build(self, count):
        self._switch = self._create_host("switch", "", 0)
        self._configure(self._switch, "link add bridge0 type bridge", "link set bridge0 up")
        for index in range(count):
            self.add(index + 1)
        return list(self.hosts)

    def add(self, number):
        """Plugs in one more host, whose address ends in `number`. It may take that of one that is cut off."""
        index = len(self.hosts)
        host = self._create_host(f"node{index}", f"198.51.100.{number}", _CLOCKS[index % len(_CLOCKS)])
        self.hosts.append(host)
        self._configure(
            self._switch,
            f"link add {host.name} type veth peer name {INTERFACE} netns {host.namespaces['net']}",
            f"link set {host.name} master bridge0 up",
        )
        self._configure(
            host,
            "link set lo up",
            f"address add {host.address}/24 dev {INTERFACE}",
            # The hardware address goes with the other, so that no host's ARP cache becomes stale.
            f"link set {INTERFACE} address 02:00:00:00:00:{number:02x} up",
        )
        return host

    def cut(self, host):
        """Unplugs the host. Packets vanish, and neither end is told."""
        self._configure(self._switch, f"link set {host.name} nomaster")

    def heal(self, host):
        self._configure(self._switch, f"link set {host.name} master bridge0")

    def close(self):
        """Kills every host and lets go of its namespaces. A second call does nothing."""
        self._cleanup.close()

    @staticmethod
    def _configure(host, *commands):
        host.run("ip", "-batch", "-", script="\n".join(commands))

    def _create_host(self, name, address, clock):
        namespaces = self._create_namespaces(clock)
        host = Host(name, address, namespaces, os.readlink(namespaces["net"]), secrets.token_hex(_MARK_BYTES))
        self._cleanup.callback(host.kill)
        host.run("hostname", name)
        return host

    def _create_namespaces(self, clock):
        """Returns `Host.namespaces` for a new host whose clock is `clock` seconds ahead."""
        files = {"net": "net", "uts": "uts"}
        options = ["--net", "--uts"]
        if has_time_namespaces():
            files["time"] = "time_for_children"
            options += ["--time", f"--monotonic={clock}"]
        # The child prints a line once it is in the namespaces, and ends when its input is closed.
        command = ["unshare", *options, "sh", "-c", "echo && exec cat"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
            if not child.stdout.readline():
                raise OSError(child.stderr.read().strip())
            return {kind: self._hold_namespace(child.pid, file) for kind, file in files.items()}

    def _hold_namespace(self, pid, file):
        """Keeps a namespace of that process open until `close`, and returns a path to it."""
        descriptor = os.open(f"/proc/{pid}/ns/{file}", os.O_RDONLY)
        if os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/self/ns/{file}")):
            os.close(descriptor)
            raise OSError(f"unshare left its child in the machine's own {file} namespace")
        self._cleanup.callback(os.close, descriptor)
        return f"/proc/{os.getpid()}/fd/{descriptor}"


def _read_proc_file(pidfd, name):
    with open(os.open(name, os.O_RDONLY, dir_fd=pidfd), errors="replace") as file:
        return file.read()


def _run(command, script=None):
    ended = subprocess.run(command, input=script, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT)
    if ended.returncode:
        raise OSError(f"{' '.join(command)}: {ended.stderr.strip()}")
    return ended.stdout


@functools.cache
def has_time_namespaces():
    with contextlib.suppress(OSError):
        _run(["unshare", "--time", "true"])
        return True
    return False


@functools.cache
def obstacle():
    """Why this machine cannot make hosts, if so."""
    try:
        with contextlib.closing(Network()) as network:
            network.build(1)[0].block("1")
    except OSError as error:
        return f"hosts need network namespaces, iproute2, nftables and root: {error}"
    return None
