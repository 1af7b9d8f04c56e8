"""What /proc says about a process that may be a rank."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from hangless.system import _procfs as procfs

# Torchrun sets this for its ranks.
TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"
# Torch's names for the threads that run Gloo's collectives, and for those that watch NCCL's.
GLOO_THREAD = "pt_gloo_runloop"
NCCL_THREAD = "pt_nccl_"

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")
_DATA_WORKER = "pt_data_worker"
_HELPER_MODULES = ("multiprocessing.resource_tracker", "hangless.monitor.", "_inductor/compile_worker")
_TORCH_LIBRARY = re.compile(r" (/.*/)lib/libtorch_python\.so")


@dataclass(eq=False)
class Process:
    """One process of this host. Each fact is read once, when it is first needed."""

    pid: int
    name: str
    status: procfs.Status
    parent: Process | None = field(default=None, repr=False)
    children: list[Process] = field(default_factory=list, repr=False)
    """In the order in which they were started."""

    def _read(self, name: str) -> str:
        """A file of its folder in /proc. Empty if the process is gone or is not ours to read."""
        try:
            return Path(f"/proc/{self.pid}/{name}").read_bytes().decode(errors="replace")
        except OSError:
            return ""

    @cached_property
    def command(self) -> list[str]:
        return self._read("cmdline").rstrip("\0").split("\0")

    @cached_property
    def environment(self) -> dict[str, str]:
        """The variables that it was started with. What it has put in `os.environ` since is not there."""
        entries = (entry.partition("=") for entry in self._read("environ").split("\0"))
        return {name: value for name, _, value in entries if name}

    @cached_property
    def identity(self) -> tuple[str, ...]:
        """The values of the rank variables, which a rank shares with its wrapper and its children.

        It is empty if the process has none of them.
        """
        values = tuple(self.environment.get(name, "") for name in (*_RANK_VARIABLES, TORCHRUN_VARIABLE))
        return values if any(values) else ()

    @cached_property
    def _mapped_files(self) -> str:
        return self._read("maps")

    @cached_property
    def is_python(self) -> bool:
        with contextlib.suppress(OSError):
            program = os.path.basename(os.readlink(f"/proc/{self.pid}/exe"))
            return program.startswith("python") or bool(self.torch_folder)
        return False

    @cached_property
    def torch_folder(self) -> str:
        """The folder of the torch that it has imported, or an empty string."""
        found = _TORCH_LIBRARY.search(self._mapped_files)
        return found[1] if found else ""

    @cached_property
    def thread_names(self) -> dict[int, str]:
        """The kernel's name for each thread, by the thread's id."""
        try:
            threads = os.listdir(f"/proc/{self.pid}/task")
        except OSError:
            return {}
        return {int(thread): self._read(f"task/{thread}/comm").strip() for thread in threads}

    @property
    def has_process_group(self) -> bool:
        return any(name.startswith((GLOO_THREAD, NCCL_THREAD)) for name in self.thread_names.values())

    @property
    def script(self) -> str:
        """The name of the file or module that it runs, or an empty string."""
        words = (word for word in self.command[1:] if not word.startswith("-"))
        return os.path.basename(next(words, ""))

    @property
    def is_zombie(self) -> bool:
        return self.status.state in (procfs.ZOMBIE, procfs.DEAD)

    @property
    def is_helper(self) -> bool:
        """Whether it is of a kind that serves a rank, such as a DataLoader worker."""
        command = " ".join(self.command)
        return self.name == _DATA_WORKER or any(module in command for module in _HELPER_MODULES)

    @property
    def is_from_multiprocessing(self) -> bool:
        """Whether it was forked from a Python process, or started by `multiprocessing` in another way."""
        is_fork = self.parent is not None and self.is_python and self.command == self.parent.command
        return is_fork or any(word.startswith("from multiprocessing.") for word in self.command)

    @property
    def is_forbidden(self) -> bool:
        """Whether the kernel refuses us its memory. Opening that takes the same right as py-spy needs."""
        try:
            os.close(os.open(f"/proc/{self.pid}/mem", os.O_RDONLY))
        except OSError as error:
            return isinstance(error, PermissionError) and not self.is_zombie
        return False

    def ancestors(self) -> list[Process]:
        """Its parent first."""
        return [self.parent, *self.parent.ancestors()] if self.parent else []

    def family(self) -> list[Process]:
        """This process and all beneath it."""
        return [self, *(process for child in self.children for process in child.family())]


def process_tree() -> dict[int, Process]:
    """All processes of this host by pid, linked to their parents and children. Ours is left out."""
    processes: dict[int, Process] = {}
    children: dict[int, list[Process]] = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid != os.getpid() and (status := procfs.status_of(pid)):
                name = Path(f"/proc/{pid}/comm").read_bytes().decode(errors="replace").strip()
                processes[pid] = Process(pid, name, status)
                children[procfs.parent_of(pid)].append(processes[pid])
    for pid, process in processes.items():
        process.children = sorted(children[pid], key=lambda child: (child.status.started, child.pid))
        for child in process.children:
            child.parent = process
    return processes
