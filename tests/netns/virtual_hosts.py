"""Separate hosts on one machine: each has a network stack, a name and a monotonic clock of its own.

A keeper process holds each host's namespaces, and ends with the test run even if that is killed. The
hosts meet on a bridge inside one more namespace, so the machine's own network is never touched.
"""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
from dataclasses import dataclass

import psutil

INTERFACE = "job0"
_COMMAND_LIMIT = 20
# Seconds ahead of the machine's clock. The first host is neither the earliest nor the latest.
_CLOCKS = (50_000, 0, 100_000)


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    keeper: int
    has_own_clock: bool

    def _namespaces(self):
        kinds = {"net": "net", "uts": "uts", **({"time": "time_for_children"} if self.has_own_clock else {})}
        return {kind: f"/proc/{self.keeper}/ns/{file}" for kind, file in kinds.items()}

    def enter(self):
        """Moves this process, which must have one thread, onto the host."""
        for path in self._namespaces().values():
            with open(path) as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {path}")

    def command(self, *words):
        return ["nsenter", *(f"--{kind}={path}" for kind, path in self._namespaces().items()), *words]

    def run(self, *words, script=None):
        return _run(self.command(*words), script)

    def processes(self):
        """Those that the test has put on this host, and their descendants."""
        own, found = os.readlink(f"/proc/{self.keeper}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.keeper and os.readlink(f"/proc/{process.pid}/ns/net") == own:
                    found.append(process)
        return found

    def kill(self):
        """All are stopped first, so that none sees another die."""
        processes = self.processes()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def block(self, ports):
        rules = f"chain input {{ type filter hook input priority 0; tcp dport {ports} drop; }}"
        self.run("nft", "-f", "-", script=f"table inet firewall {{\n{rules}\n}}\n")


class Network:
    def __init__(self):
        self._keepers = []
        self._switch = None
        self.hosts = []

    def build(self, count):
        self._switch = self._keep("switch", "", 0)
        self._configure(self._switch, "link add bridge0 type bridge", "link set bridge0 up")
        for index in range(count):
            host = self._keep(f"node{index}", f"198.51.100.{index + 1}", _CLOCKS[index])
            self.hosts.append(host)
            self._configure(
                self._switch,
                f"link add {host.name} type veth peer name {INTERFACE} netns {host.keeper}",
                f"link set {host.name} master bridge0 up",
            )
            self._configure(
                host,
                "link set lo up",
                f"address add {host.address}/24 dev {INTERFACE}",
                f"link set {INTERFACE} up",
            )
        return self.hosts

    def cut(self, host):
        """Packets vanish, and neither end is told."""
        self._configure(self._switch, f"link set {host.name} nomaster")

    def heal(self, host):
        self._configure(self._switch, f"link set {host.name} master bridge0")

    def close(self):
        for host in self.hosts:
            host.kill()
        for keeper in self._keepers:
            keeper.kill()
            keeper.communicate()

    @staticmethod
    def _configure(host, *commands):
        host.run("ip", "-batch", "-", script="\n".join(commands))

    def _keep(self, name, address, clock):
        own_clock = ["--time", f"--monotonic={clock}"] if has_time_namespaces() else []
        command = [
            "unshare",
            "--net",
            "--uts",
            *own_clock,
            "sh",
            "-c",
            f"hostname {name} && echo && exec cat",
        ]
        pipe = subprocess.PIPE
        keeper = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        self._keepers.append(keeper)
        if not keeper.stdout.readline():
            raise OSError(keeper.stderr.read().strip())
        return Host(name, address, keeper.pid, bool(own_clock))


def _run(command, script=None):
    ended = subprocess.run(command, input=script, capture_output=True, text=True, timeout=_COMMAND_LIMIT)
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
