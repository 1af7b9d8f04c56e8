"""Finds what an import has done to the fork server that its ranks could not inherit, or must not share."""

from __future__ import annotations

import contextlib
import os
import random
import sys

from hangless.system._procfs import status_of

# Processes can share these without noticing.
_HARMLESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")


def _threads() -> set[int]:
    """The ids of this process's threads, native ones included."""
    ids = map(int, os.listdir("/proc/self/task"))
    return {each for each in ids if (status := status_of(os.getpid(), each)) and not status.exiting}


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It was the listing's own.
            files.add((descriptor, os.readlink(f"/proc/self/fd/{descriptor}")))
    return files


def _try_a_fork() -> None:
    """Forks once, since some pools, such as OpenBLAS's, end their threads for that and restart on demand."""
    pid = os.fork()
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)


def _has_started_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def _seeds() -> dict[str, object]:
    """For each global generator, a value that seeding changes, and that a few draws do not."""
    seeds: dict[str, object] = {"random": random.getstate()[1][:4]}
    if torch := sys.modules.get("torch"):
        seeds["torch"] = torch.initial_seed()
    if numpy_random := sys.modules.get("numpy.random"):
        seeds["numpy"] = numpy_random.get_state()[1][:4].tolist()
    return seeds


class SideEffects:
    """Compares this process with what it was before the latest import."""

    def __init__(self) -> None:
        self._threads = {os.getpid()}
        self._files = _open_files()
        self._had_started_cuda = False
        self._seeds: dict[str, object] = {}
        self._note_new_generators()

    def _note_new_generators(self) -> None:
        # The first draw of a Mersenne Twister rewrites its whole state, and so would look like seeding.
        if "random" not in self._seeds:
            random.random()
        if "numpy" not in self._seeds and (numpy_random := sys.modules.get("numpy.random")):
            numpy_random.random()
        self._seeds = _seeds()

    def find_new(self) -> str | None:
        """What has happened since the last call that rules out preloading, if anything has."""
        if _threads() - self._threads:
            _try_a_fork()
        new_threads = _threads() - self._threads
        self._threads |= new_threads

        files = _open_files()
        new_files = sorted(path for _, path in files - self._files if path not in _HARMLESS_FILES)
        self._files = files

        starts_cuda = _has_started_cuda() and not self._had_started_cuda
        self._had_started_cuda |= starts_cuda

        has_seeded = any(self._seeds.get(name, seed) != seed for name, seed in _seeds().items())
        self._note_new_generators()

        if starts_cuda or any(path.startswith(_GPU_DEVICES) for path in new_files):
            return "touches CUDA"
        if new_threads:
            return "starts a thread"
        if new_files:
            return f"keeps {new_files[0]} open"
        return "seeds a random generator" if has_seeded else None
