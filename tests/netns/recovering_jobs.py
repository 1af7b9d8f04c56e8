"""Runs `scripts/train_in_steps.py` under one `hangless run` on each host, and breaks it."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

from virtual_hosts import INTERFACE

SCRIPT = Path(__file__).parent / "scripts" / "train_in_steps.py"
STEPS = 12
# For each wait. It is far below the ten minutes for which a launcher would wait for a replacement.
_LIMIT = 150


class Launcher:
    """One `hangless run`, and all that it and its ranks print."""

    def __init__(self, host, index, process, log):
        self.host = host
        self.index = index
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def starts(self):
        """For each time that a rank of this host has reached the loop: the rank, and its first step."""
        return [
            (int(rank), int(step)) for rank, step in re.findall(r"rank (\d+) begins at (\d+)", self.output)
        ]

    @property
    def faults(self):
        """The lines of the list that the launcher prints last."""
        return re.findall(r"^  (.*); .*$", self.output.partition("hangless: the job had ")[2], re.MULTILINE)


class RecoveringJob:
    """The first host has the store. The `network` fixture ends all processes."""

    def __init__(self, network, folder, rendezvous, *words, hosts=2, ranks=1, conf="", env=None, ddp=False):
        """`words` are options of `hangless run`, and `ranks` is the number on each host."""
        self.hosts = network.build(hosts)
        self.launchers = []
        """Those that have not been destroyed."""
        self._all = []
        self._network = network
        self._folder = folder
        self._rendezvous = rendezvous
        self._words = [f"--nnodes={hosts}", f"--nproc-per-node={ranks}", *words]
        self._world_size = hosts * ranks
        self._conf = conf
        self._env = {"HANGLESS_SNAPSHOT_EVERY": "1"} | (env or {})
        self._script = [SCRIPT, *["ddp"] * ddp]

    def plant(self, step, rank, *actions):
        (self._folder / f"plant-{step}-{rank}").write_text(" ".join(actions))

    def hold_at(self, step):
        """Has all ranks wait inside that step, the first time, until `release`."""
        for rank in range(self._world_size):
            self.plant(step, rank, "hold")

    def await_hold(self, step):
        """The snapshot of the step before is committed by then, and that of this one is taken."""
        self.until(
            lambda: sum(each.output.count(f"holds at {step}\n") for each in self._all) == self._world_size
        )

    def release(self, step):
        (self._folder / f"go-{step}").touch()

    def start(self):
        self.launchers = []
        return [self.launch(host, index) for index, host in enumerate(self.hosts)]

    def launch(self, host, index, prelude="", **env):
        """Runs the command of the job's host with this index. The launcher first runs the code `prelude`."""
        program = (
            ["-c", f"{prelude}\nfrom hangless.cli._app import main; main()"]
            if prelude
            else ["-m", "hangless"]
        )
        store = self.hosts[0].address
        conf = [self._conf] if self._conf else []
        if self._rendezvous == "static":
            words = [f"--node-rank={index}", f"--master-addr={store}"]
        else:
            words = ["--rdzv-backend=c10d", f"--rdzv-endpoint={store}", f"--local-addr={host.address}"]
            conf.append(f"is_host={int(index == 0)}")
        words += [f"--rdzv-conf={','.join(conf)}", *self._words, *self._script]
        own = {"HANGLESS_DIR": str(self._folder / host.name), "GLOO_SOCKET_IFNAME": INTERFACE}
        log = self._folder / f"launcher-{len(self._all)}-on-{host.name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                host.command(sys.executable, *program, "run", *words),
                cwd=self._folder,
                # A launcher that is killed leaves its temporary folders behind.
                env=os.environ
                | own
                | {"OMP_NUM_THREADS": "1", "TMPDIR": str(self._folder)}
                | self._env
                | env,
                stdout=file,
                stderr=file,
            )
        launcher = Launcher(host, index, process, log)
        self.launchers.append(launcher)
        self._all.append(launcher)
        return launcher

    def destroy(self, launcher):
        """Its host is cut off first, so that no other hears of the end."""
        self._network.cut(launcher.host)
        launcher.host.kill()
        launcher.process.wait(_LIMIT)
        self.launchers.remove(launcher)

    def replace(self, launcher, number=None):
        """Runs its command on a new host, whose address ends in `number` or else is the same."""
        host = self._network.add(number or int(launcher.host.address.rpartition(".")[2]))
        return self.launch(host, launcher.index)

    def until(self, condition):
        """Fails early if all launchers have ended."""
        deadline = time.monotonic() + _LIMIT
        while True:
            is_running = any(each.process.poll() is None for each in self.launchers)
            if condition():
                return
            assert is_running and time.monotonic() < deadline, f"the condition never held{self}"
            time.sleep(0.02)

    def await_text(self, launcher, text):
        self.until(lambda: text in launcher.output)

    def await_end(self, status):
        self.until(lambda: all(each.process.poll() is not None for each in self.launchers))
        assert [each.process.returncode for each in self.launchers] == [status] * len(self.launchers), str(
            self
        )

    def await_same_bits(self):
        self.await_end(0)
        output = "".join(each.output for each in self.launchers)
        assert "other bits" not in output, str(self)
        assert len(set(re.findall(r"rank (\d+) has the same bits", output))) == self._world_size, str(self)

    def __str__(self):
        return "".join(f"\n===== {each.host.name}\n{each.output}" for each in self._all)
