"""A real Slurm of the tests' own: a controller and two nodes, each in namespaces of its own.

Each host has its own name, network, processes, /tmp and /dev/shm. It sees the cluster's configuration in
place of the machine's, and ends with the test process. As on real clusters, Slurm tracks a step's processes
with a cgroup, so it finds those that have left their session too. That cgroup lies inside one of the host's.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from virtual_hosts import Host, Network
from virtual_hosts import obstacle as network_obstacle
from waiting import until

SCRIPTS = Path(__file__).parent / "scripts"
NODES = ("node1", "node2")
_FREEZER = Path("/sys/fs/cgroup/freezer")
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "bindfs")
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
# A command of Slurm takes a second at most. After this long it fails the test.
_COMMAND_TIMEOUT = 30
# Seconds between Slurm's SIGTERM and its SIGKILL. The default is 30.
KILL_WAIT = 10

# Runs a command in the cgroup $0. It is removed by this shell, which outlives even a test run that is killed.
_IN_NEW_CGROUP = """
mkdir "$0" || exit
(echo $BASHPID > "$0/cgroup.procs" && exec "$@")
find "$0" -depth -type d -delete
"""

_SLURM_CONF = f"""\
ClusterName=tests
SlurmctldHost=node0
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait={KILL_WAIT}
ReturnToService=2
# Several jobs share the nodes, which claim more processors than the machine may have.
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=DEFAULT CPUs=64
{{nodes}}
PartitionName=all Nodes=ALL Default=YES
"""


def obstacle():
    """Why this machine cannot run the cluster, if so."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"{', '.join(missing)} not found; `make test-slurm` installs them"
    if not os.access(_FREEZER / "tasks", os.W_OK):
        return f"Slurm's process tracking needs root, and the freezer of cgroup v1 at {_FREEZER}"
    return network_obstacle()


@dataclass(frozen=True)
class Machine:
    """One running host of the cluster."""

    host: Host
    init: psutil.Process
    """Its first process."""

    def command(self, *words, folder="/"):
        inside = ["nsenter", f"--target={self.init.pid}", "--mount", "--pid", "--cgroup"]
        return self.host.command(*inside, "env", f"--chdir={folder}", f"PATH={_PATH}", *map(str, words))

    def path(self, path):
        """Where the test finds a file of this host."""
        return Path(f"/proc/{self.init.pid}/root{path}")

    def commands(self, **variables):
        """The command line of each process here that has these variables."""
        found = []
        for process in self.init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if variables.items() <= process.environ().items():
                    found.append(" ".join(process.cmdline()))
        return found


class Cluster:
    """`folder / "home"` is the file system that all hosts share."""

    def __init__(self, folder):
        self.home = folder / "home"
        self.machines = {}
        """By Slurm's name for each. The controller is node0."""
        self._folder = folder
        self._cleanup = contextlib.ExitStack()
        self.network = self._cleanup.enter_context(contextlib.closing(Network()))

    def start(self, host_names=NODES):
        """`host_names` are what `hostname` prints on the nodes."""
        self.home.mkdir()
        controller, *nodes = self.network.build(1 + len(NODES))
        self._configure(controller, dict(zip(nodes, host_names, strict=True)))
        self._boot(controller, "slurmctld")
        for node, name in zip(nodes, host_names, strict=True):
            node.run("hostname", name)
            self._boot(node, "slurmd")
        until(lambda: self.run("sinfo", "-hN", "-o%T", check=False).stdout.split() == ["idle"] * len(NODES))

    def close(self):
        self._cleanup.close()

    def run(self, *words, folder="/", check=True):
        """Runs a command on the controller."""
        command = self.machines["node0"].command(*words, folder=folder)
        ended = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT)
        assert not (check and ended.returncode), f"{words}: {ended.stderr}"
        return ended

    def drained(self):
        """The reason for each node that takes no new jobs."""
        lines = self.run("sinfo", "-hN", "--states=drain,down", "-o%N %E").stdout.splitlines()
        return dict(line.split(" ", 1) for line in lines)

    def _configure(self, controller, names):
        folder = self._folder / "etc"
        folder.mkdir()
        short = {node: name.partition(".")[0] for node, name in names.items()}
        nodes = (f"NodeName={node.name} NodeHostname={short[node]} NodeAddr={node.address}" for node in names)
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(nodes="\n".join(nodes)))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        hosts = ["127.0.0.1 localhost", f"{controller.address} {controller.name}"]
        hosts += [f"{node.address} {name} {short[node]} {node.name}" for node, name in names.items()]
        hosts += [f"::ffff:{line}" for line in hosts]  # Torch's store looks its clients up in this form.
        (folder / "hosts").write_text("\n".join(hosts) + "\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))

    def _boot(self, host, daemon):
        cgroup = _FREEZER / f"hangless-test-{host.mark}"
        disk = self._folder / host.name
        (disk / "tmp").mkdir(parents=True)
        needed = {self.home, SCRIPTS.parents[2], Path(sys.prefix), Path(sys.base_prefix)}
        shared = sorted(folder for folder in needed if folder.is_relative_to("/tmp"))
        join = ["bash", "-c", _IN_NEW_CGROUP, cgroup]
        unshare = ["unshare", "--pid", "--cgroup", "--mount", "--mount-proc", "--fork", "--kill-child"]
        boot = ["bash", SCRIPTS / "boot.sh", self._folder / "etc", disk, self.home, daemon, *shared]
        command = host.command("env", f"PATH={_PATH}", *join, *unshare, *boot)
        with open(disk / "console.log", "w") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        self._cleanup.callback(process.communicate, timeout=_COMMAND_TIMEOUT)

        def init_with_daemon():
            assert process.poll() is None, (disk / "console.log").read_text()
            with contextlib.suppress(psutil.NoSuchProcess):
                for init in psutil.Process(process.pid).children(recursive=True):
                    if any(child.name() == daemon for child in init.children()):
                        return init
            return None

        self.machines[host.name] = Machine(host, until(init_with_daemon))
