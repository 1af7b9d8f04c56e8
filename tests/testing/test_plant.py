"""Each planted fault brings its real verdict, and the harness judges a test by the ranks that are left."""

from __future__ import annotations

import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness_runs import Run, run, run_pytest

import hangless
from hangless import Cause
from hangless.testing import plant
from hangless.testing.processes._launch import launch

_CANNOT_BE_PLANTED = (Cause.UNREACHABLE, Cause.TRANSPORT)


def _verdict(call, *args, **named) -> hangless.Verdict:
    with pytest.raises(hangless.CollectiveError) as caught:
        call(*args, **named)
    return caught.value.verdict


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fault", [cause for cause in Cause if cause not in _CANNOT_BE_PLANTED], ids=str)
def test_peers_get_the_verdict(fault: Cause) -> None:
    dist.barrier()
    plant(fault, rank=0, operation=2)
    dist.barrier()
    if fault in (Cause.ABSENT, Cause.FROZEN):
        dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    verdict = _verdict(dist.all_reduce, torch.ones(1))
    assert (verdict.cause, verdict.culprits) == (fault, (0,)), verdict.message
    assert "<string>" not in verdict.message
    if fault is Cause.RAISED:
        assert "PlantedError" in verdict.message
        assert "test_peers_get_the_verdict" in verdict.message


@pytest.mark.ranks(2)
def test_interrupted() -> None:
    plant("interrupted", rank=1)
    if dist.get_rank() == 1:
        with pytest.raises(KeyboardInterrupt):
            dist.barrier()
    verdict = _verdict(dist.barrier)
    assert (verdict.cause, verdict.culprits) == ("aborted", (1,))


@pytest.mark.ranks(3)
def test_a_mismatch_waits_for_a_collective_of_its_group() -> None:
    rank, group = dist.get_rank(), dist.new_group([1, 2])
    if rank:
        plant("mismatch", rank=2, group=group)
    dist.barrier()
    if rank:
        (dist.send if rank == 2 else dist.recv)(torch.ones(1), 3 - rank, group=group)
        assert _verdict(dist.barrier, group).cause == "mismatch"
        assert "_run" not in vars(group)
    dist.barrier()


@pytest.mark.ranks(2)
def test_sends_receives_and_dispatched_calls_count() -> None:
    plant("deadlock", rank=1, operation=4)
    rank = dist.get_rank()
    (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name))
    verdict = _verdict(dist.barrier)
    assert (verdict.cause, verdict.culprits) == ("deadlock", (1,))


@pytest.mark.ranks(3)
def test_in_the_backward_pass_of_ddp() -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    plant("mismatch", rank=1)
    verdict = _verdict(loss.backward)
    assert (verdict.cause, verdict.culprits) == ("mismatch", (1,))


@pytest.mark.ranks(4)
def test_shrinking_after_each_of_two_faults() -> None:
    first = dist.get_rank()
    for fault in ("died", "frozen"):
        plant(fault, rank=0)
        if fault == "frozen":
            dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        verdict = _verdict(dist.barrier)
        assert (verdict.cause, verdict.culprits) == (fault, (0,))
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        hangless.shrink()
    total = torch.tensor(first)
    dist.all_reduce(total)
    assert (total, dist.get_rank()) == (2 + 3, first - 2)


@pytest.mark.ranks(1)
def test_bad_arguments() -> None:
    for fault, arguments, message in [
        ("dies", {}, "there is no fault 'dies'. Choose from died, exited"),
        (Cause.TRANSPORT, {}, "no rank can bring about 'transport'"),
        ("died", {"rank": 1}, r"global ranks, \[0\], not 1"),
        ("died", {"rank": True}, "rank must be an integer, not True"),
        ("died", {"operation": 0}, "operation counts from 1"),
        ("died", {"operation": 1.0}, "operation must be an integer, not 1.0"),
        ("absent", {}, "at least two ranks"),
        ("died", {"group": dist.new_group(backend="gloo")}, "needs a hangless group"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            plant(fault, **{"rank": 0, **arguments})
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with pytest.raises(ValueError, match="handler for SIGINT"):
        plant("interrupted", rank=0)


def _script(rank: int, world_size: int, init_method: str) -> str:
    dist.init_process_group("hangless", init_method, rank=rank, world_size=world_size)
    plant("raised", rank=1)
    try:
        dist.barrier()
    except BaseException as error:
        return f"{error.verdict.cause} {error.verdict.culprits}"
    return "no fault"


def test_in_a_script_no_except_catches_it(tmp_path: Path) -> None:
    with launch(_script, 2, env={"HANGLESS_DIR": str(tmp_path)}) as ranks:
        peer, culprit = ranks.wait(60)
    assert peer.value == "raised (1,)"
    assert (culprit.value, culprit.exit_code) == (None, 1)
    assert "in _script" in culprit.output
    assert "PlantedError" in culprit.output
    assert "_boot.py" not in culprit.output


@pytest.fixture(scope="module")
def planted(tmp_path_factory: pytest.TempPathFactory) -> Run:
    return run_pytest(tmp_path_factory.mktemp("planted"), "planted.py")


def test_a_plant_that_never_fires_fails_its_own_test_only(planted: Run) -> None:
    assert "'died' never fired" in planted.phase("test_too_late").text
    assert "rank 1 did not reach operation 2" in planted.phase("test_too_late").text
    assert "'exited' never fired" in planted.phase("test_only_on_another_rank").text
    assert planted.phase("test_skipped", "teardown").outcome == "passed"
    assert planted.phase("test_next").outcome == "passed"


def test_the_survivors_decide(planted: Run) -> None:
    call = planted.phase("test_unhandled")
    assert "rank 1 of 2 failed" in call.text
    assert "rank 0: lost to the planted fault 'raised'" in call.text
    assert "PlantedError" in call.sections["Captured stdout and stderr of rank 0, call"]
    assert "no rank survived" in planted.phase("test_nobody_left").text
    assert planted.phase("test_frozen_outlasts_the_timeout").outcome == "passed"
    assert "5 failed, 3 passed, 1 skipped in" in planted.output


def test_under_unittest(tmp_path: Path) -> None:
    output = run(tmp_path, "-m", "unittest", "planted").output
    assert "FAILED (failures=1)" in output
    assert "'aborted' never fired" in output
