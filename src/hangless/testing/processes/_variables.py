"""The environment variables from which libraries learn that a process is a rank, as under torchrun."""

from __future__ import annotations

import os
import socket

_ADDRESS = "127.0.0.1"
_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def reserve_port() -> socket.socket:
    """A socket that keeps a free port from being given to anyone else, until it is closed.

    It does not listen, so a store that rank 0 starts can still bind the same port.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((_ADDRESS, 0))
    return reservation


def set_rank_variables(rank: int, world_size: int, port: int) -> None:
    """Describe this rank in the environment, in place of whichever job the caller is a part of."""
    import torch

    values = rank, rank, world_size, world_size, _ADDRESS, port
    os.environ.update(zip(_NAMES, map(str, values), strict=True))
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # Rank 0 would start no store.
    # Without it, accelerate warns and gives each rank more threads.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not torch.accelerator.device_count():
        # Without it, `Accelerator()` ignores the other variables on such a machine, and sees one process.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def rank_variables() -> list[str | None]:
    """The present values of the variables that say which rank this is, and of which job."""
    return [os.environ.get(name) for name in _NAMES]
