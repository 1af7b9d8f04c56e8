"""Starts jobs that know nothing of hangless, for `hangless status --pid` to look at."""

import contextlib
import os
import subprocess
import sys

import psutil
from waiting import until

from hangless.system import _procfs as procfs

TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
_ENVIRONMENT = {"HANGLESS_WATCH": "0", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Unwatched:
    """A command and all beneath it. A rank that enters a phase writes its pid to the file `PHASE.RANK`."""

    def __init__(self, command, folder, **env):
        self.folder = folder
        self._known = set()
        with open(folder / "output", "ab") as output:
            self.launcher = psutil.Popen(
                list(map(str, command)),
                cwd=folder,
                env=os.environ | _ENVIRONMENT | env,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.pid = self.launcher.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self._family(), self.launcher]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.launcher.wait(10)

    def _family(self):
        """All processes that were ever seen beneath the launcher, since orphans must be ended too."""
        with contextlib.suppress(psutil.Error):
            self._known.update(self.launcher.children(recursive=True))
        return self._known

    def ranks(self, phase, count):
        """The processes of that many ranks, in the order of their ranks, once they have entered the phase."""

        def pids():
            assert self.launcher.poll() is None, (self.folder / "output").read_text()
            paths = sorted(self.folder.glob(f"{phase}.[0-9]"))
            texts = [path.read_text() for path in paths]
            return len(texts) == count and all(texts) and list(map(int, texts))

        wanted = until(pids)
        family = {process.pid: process for process in self._family()} | {self.pid: self.launcher}
        return [family[pid] for pid in wanted]

    def stuck(self, phase, count):
        """Like `ranks`, but also waits until they have all gone to sleep."""
        ranks = self.ranks(phase, count)
        asleep(ranks)
        return ranks


def asleep(processes):
    """Waits until no thread runs, and no main thread has run since the check before."""
    checks = [None]

    def nothing_ran():
        runs = any(procfs.running_threads(each.pid) or each.status() == "disk-sleep" for each in processes)
        checks.append(None if runs else [procfs.times_slept(each.pid, each.pid) for each in processes])
        return checks[-1] is not None and checks[-1] == checks[-2]

    until(nothing_ran)
