"""Warm ranks are reused, and what a passing test leaves behind does not reach the next."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness_runs import BACKENDS

from hangless.testing._spec import Spec
from hangless.testing.pool._pools import Pools

on_each_backend = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.ranks(2, backend=name, timeout=20)) for name in BACKENDS]
)
kept: list[object] = []


def _pending_collective() -> None:
    if dist.get_rank() == 0:
        kept.append(dist.all_reduce(torch.ones(1), async_op=True))


def _extra_barrier() -> None:
    if dist.get_rank() == 1:
        kept.append(dist.barrier(async_op=True))


def _pending_receives() -> None:
    kept.append(dist.irecv(torch.zeros(1), 1 - dist.get_rank()))


def _subgroup() -> None:
    kept.append(dist.new_group([0]))


def _replaced_group() -> None:
    store = dist.HashStore()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)


def _other_variables() -> None:
    del os.environ["WORLD_SIZE"]  # As Lightning does after a fit.
    os.environ["LOCAL_RANK"] = "7"


def _short_timeout() -> None:
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(milliseconds=1))


@on_each_backend
@pytest.mark.parametrize(
    "leave",
    [
        _pending_collective,
        _extra_barrier,
        _pending_receives,
        _subgroup,
        dist.destroy_process_group,
        _replaced_group,
        _other_variables,
        _short_timeout,
        lambda: None,
    ],
)
def test_each_test_starts_afresh(backend: str, leave: Callable[[], None]) -> None:
    assert (dist.get_backend(), dist.get_world_size(), dist.get_pg_count()) == (backend, 2, 1)
    assert not kept
    rank = dist.get_rank()
    variables = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    assert variables == [rank, rank, 2, 2]
    time.sleep(0.02 * rank)  # Longer than the short timeout.
    total = torch.tensor(rank + 3)
    dist.all_reduce(total)
    assert total == 7
    leave()


@pytest.fixture(scope="module")
def pids(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.getbasetemp().parent.parent / "pids"


@pytest.mark.ranks(1, backend="gloo")
@pytest.mark.parametrize("turn", range(3))
def test_ranks_are_reused(turn: int, pids: Path) -> None:
    with pids.open("a") as file:
        print(os.getpid(), file=file)
    assert set(pids.read_text().split()) == {str(os.getpid())}


@pytest.mark.ranks(2, 3, backend="gloo")
def test_tmp_path_is_shared_and_fresh(tmp_path: Path, request: pytest.FixtureRequest) -> None:
    size = dist.get_world_size()
    assert request.node.name.endswith(f"[{size}ranks]")
    (tmp_path / str(dist.get_rank())).touch(exist_ok=False)
    dist.barrier()
    assert len(list(tmp_path.iterdir())) == size


class _IdlePool:
    """Stands in for a pool, with no processes."""

    is_open = True

    def is_usable(self) -> bool:
        return self.is_open

    def close(self) -> None:
        self.is_open = False


def test_the_least_recently_used_pools_make_room() -> None:
    pools = Pools()
    used = [pools.get(Spec(size), _IdlePool)[0] for size in (8, 4, 8, 16)]
    assert used[0] is used[2]
    assert [pool.is_open for pool in used] == [True, False, True, True]
    large, _ = pools.get(Spec(64), _IdlePool)
    assert pools.get(Spec(64), _IdlePool) == (large, False)
    assert not any(pool.is_open for pool in used)
    pools.get(Spec(2), _IdlePool)
    assert not large.is_open


@pytest.mark.parametrize(("marked", "expected"), [(True, 1), (False, 0)])
def test_the_server_starts_early_only_for_a_file_with_ranks(tmp_path, marked, expected):
    (tmp_path / "torch.py").touch()
    mark = "# pytest.mark.ranks" if marked else ""
    (tmp_path / "test_it.py").write_text(
        f"import psutil, torch\n{mark}\n"
        f"def test_it():\n    assert len(psutil.Process().children()) == {expected}\n"
    )
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
