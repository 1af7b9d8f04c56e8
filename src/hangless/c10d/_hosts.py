"""What ranks settle through the store: which job they are in, and that they share a host."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.distributed as dist

from hangless._options import Settings
from hangless.compat._world import Store
from hangless.record._folders import new_job_name

_CHECK_EVERY = 0.25


def host_of(settings: Settings) -> str:
    """Equal for processes that can reach each other's sockets and see each other's pids."""
    marks: list[object] = [settings.host_id, os.geteuid()]
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    for namespace in ("net", "pid"):
        with contextlib.suppress(OSError):
            marks.append(os.readlink(f"/proc/self/ns/{namespace}"))
    digest = hashlib.blake2b(repr(marks).encode(), digest_size=4).hexdigest()
    return f"{settings.host_id or socket.gethostname()} ({digest})"


class Registry:
    """A corner of the store for one run of the default group. A store can outlive many."""

    def __init__(self, store: Store, rank: int, host: str) -> None:
        attempt = f"hangless/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._prefix = f"{attempt}/{store.add(f'{attempt}/runs of rank {rank}', 1)}"
        self._store, self._rank, self._host = store, rank, host

    def _first(self, key: str, proposal: str) -> str:
        return bytes(self._store.compare_set(f"{self._prefix}/{key}", "", proposal)).decode()

    def job(self) -> tuple[str, str]:
        """The name and the secret of this host's job."""
        name, secret = self._first(
            f"job on {self._host}", f"{new_job_name()} {secrets.token_hex(16)}"
        ).split()
        return name, secret

    def is_first_to(self, deed: str) -> bool:
        return self._store.add(f"{self._prefix}/{deed} on {self._host}", 1) == 1

    @contextlib.contextmanager
    def watching_hosts(self, group: str) -> Iterator[Callable[[], None]]:
        """Gives a check that raises if the group spans hosts, since its ranks would never meet.

        The store is asked from a thread, and only when the meeting takes a while: its host may be frozen.
        """
        refusals: list[str] = []
        over = threading.Event()

        def watch() -> None:
            with contextlib.suppress(RuntimeError):  # The diagnosis will say if its host has died.
                while not refusals and not over.wait(_CHECK_EVERY):
                    refusals.extend(self._refusals(group))

        def check() -> None:
            if refusals:
                raise dist.DistBackendError(refusals[0])

        thread = threading.Thread(target=watch, name="hangless-hosts", daemon=True)
        thread.start()
        try:
            yield check
        finally:
            over.set()
            thread.join(_CHECK_EVERY)

    def _refusals(self, group: str) -> list[str]:
        first, key = self._first(f"host of {group}", self._host), f"refusal of {group}"
        if first != self._host:
            refusal = (
                f"hangless: a group's ranks must share a host, user and container, but rank {self._rank} "
                f"is on {self._host} and another is on {first}. Groups that span hosts need another backend."
            )
            return [self._first(key, refusal)]
        return [self._first(key, "")] if self._store.check([f"{self._prefix}/{key}"]) else []
