"""`hangless run` and the takeover, on scripts that know nothing of hangless."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from jobs import all_reduce, caught, die
from launched import hangless_run

import hangless
from hangless.compat import _cuda

SCRIPT = """
import gc, glob, os, signal, sys, time

fault = sys.argv[1]
rank = int(os.environ["RANK"])
if fault == "crashes at once":
    if rank == 1:
        sys.exit(3)
    time.sleep(600)

import torch, torch.distributed as dist
gc.freeze()  # At exit, collecting torch's modules would take a third as long as importing them.

# The ranks meet here first, so that a short timeout need not cover the import of torch.
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
open(f"ready-{attempt}-{rank}", "w").close()
while len(glob.glob(f"ready-{attempt}-*")) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.01)
if fault == "none":
    dist.init_process_group()
else:
    dist.init_process_group("gloo")
print(f"{rank}: {dist.get_backend()} {type(dist.group.WORLD).__name__} {sys.argv[2:]}\\n", end="")
dist.barrier()
if rank == 1 and attempt == "0":
    if fault == "raises":
        raise KeyError("no such sample")
    if fault == "sleeps":
        time.sleep(600)
    if fault != "none":
        os.kill(os.getpid(), signal.SIGSTOP if fault == "stops" else signal.SIGKILL)
if fault == "dies while nobody waits":
    time.sleep(600)
try:
    dist.all_reduce(torch.ones(1))
except dist.DistBackendError:
    if fault != "is survived":
        raise
    import hangless
    time.sleep(1)  # Longer than its test lets ranks live after a verdict, unless survivors are kept.
    hangless.shrink()
    print(f"survivor: {dist.get_backend()} {dist.get_world_size()}\\n", end="")
dist.destroy_process_group()
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return partial(hangless_run, tmp_path)


def final_summary(result):
    """The last thing that the launcher printed about a rank, in place of torchrun's own summary."""
    assert "Root Cause" not in result.stderr
    return result.stderr[f"\n{result.stderr}".rindex("\nhangless: rank") :]


@pytest.mark.integration
def test_an_unchanged_script_is_served_and_keeps_its_arguments(run):
    result = run("train.py", "none", "--timeout", "5", "--ranks", "2", "4", "--", "-h", installed=True)
    assert result.returncode == 0, result.stderr
    arguments = ["--timeout", "5", "--ranks", "2", "4", "--", "-h"]
    for rank, line in enumerate(sorted(result.stdout.splitlines())):
        assert line.startswith(f"{rank}: ")
        assert line.endswith(f" ProcessGroupHangless {arguments}")
    assert "hangless" not in result.stderr


@pytest.mark.integration
def test_a_failure_ends_with_one_verdict_and_no_victims_traceback(run, tmp_path):
    result = run("train.py", "raises", ranks=3)
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == 1, result.stderr
    assert result.stderr.count("Waiting:") == 1
    verdict = final_summary(result)
    assert verdict.startswith("hangless: rank 1 raised KeyError")
    [report] = tmp_path.glob("jobs/*/report.json")
    assert str(report) in verdict.splitlines()[-1]


def test_the_timeout_is_set_and_a_stopped_rank_does_not_hold_up_the_end(run):
    result = run("--timeout", "2", "train.py", "stops")
    assert result.returncode == 1
    assert "stopped" in final_summary(result), result.stderr


def test_a_death_that_nobody_waited_for_is_reported(run, tmp_path):
    # No verdict comes until all ranks are gone, so the monitor gets its time for the report instead.
    result = run("train.py", "dies while nobody waits", _VERDICT_TIMEOUT=0.5, _EXIT_TIMEOUT=6.5)
    assert final_summary(result).startswith("hangless: rank 1 died of SIGKILL"), result.stderr
    assert list(tmp_path.glob("jobs/*/report.json"))


def test_a_rank_that_fails_before_it_has_a_group(run):
    result = run("train.py", "crashes at once")
    assert result.returncode == 1
    assert final_summary(result).startswith("hangless: rank 1 exited with status 3 before")


def test_each_failed_attempt_gets_its_verdict_and_a_restart_can_succeed(run):
    result = run("--max-restarts=1", "train.py", "dies")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("hangless: rank 1 died of SIGKILL") == 1


def test_survivors_can_be_kept(run):
    result = run("--keep-survivors", "train.py", "is survived", ranks=3, _EXIT_TIMEOUT=0.2)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("survivor: gloo 2") == 2
    assert result.stderr.endswith("hangless: the job finished without rank 1\n")


def test_keeping_survivors_does_not_wait_for_a_culprit_once_they_have_given_up(run):
    result = run("--keep-survivors", "--timeout", "2", "train.py", "sleeps")
    assert result.returncode == 1
    assert final_summary(result).startswith("hangless: rank 1 "), result.stderr


def test_with_run_path_an_early_traceback_is_shown(run, tmp_path):
    (tmp_path / "broken.py").write_text("raise KeyError('no such setting')")
    result = run("--run-path", str(tmp_path / "broken.py"), ranks=1, installed=True)
    assert (result.returncode, "no such setting" in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("option", "value"),
    [("--timeout", "soon"), ("--takeover", "mpi"), ("--shutdown-grace", "-1"), ("--idle-timeout", "0")],
)
def test_a_bad_option_is_refused_once(run, option, value):
    result = run(option, value, "train.py")
    [line] = result.stderr.splitlines()
    assert (result.returncode, option[2:6] in line, repr(value) in line) == (2, True, True)


def what_torch_says():
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group([0, 1], backend="cpu:gloo")]
    for group in groups:
        all_reduce(group)
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    names = [(dist.get_backend(g), dist.get_backend_config(g), g.name(), g.group_name) for g in groups]
    return names, [hasattr(group, "_is_hangless") for group in groups]


def without_and_with_takeover(rank, world_size, init_method, backend):
    # Dynamo, if it was preloaded, has registered this, which changes how torch names its own groups.
    dist.Backend._plugins.pop("FAKE", None)
    store = dist.FileStore(init_method.removeprefix("file://"))
    found = []
    for takeover in ("", "gloo"):
        os.environ["HANGLESS_TAKEOVER"] = takeover
        dist.init_process_group(
            backend, store=dist.PrefixStore(takeover, store), rank=rank, world_size=world_size
        )
        found.append(what_torch_says())
        dist.destroy_process_group()
    return found


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["gloo", None, "cpu:gloo"])
def test_torch_answers_as_it_did_without_the_takeover(jobs, backend):
    for outcome in jobs.run(without_and_with_takeover, 2, backend, timeout=None):
        assert outcome.value, outcome.traceback
        (before, ours_before), (after, ours_after) = outcome.value
        assert before == after
        assert (ours_before, ours_after) == ([False] * 3, [True] * 3)


def splits_and_dies(rank, world_size, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size)
    assert dist.get_backend(hangless.split_group([[0, 1]])) == "gloo"
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    dist.barrier()
    return die() if rank else caught(all_reduce).verdict.culprits


@pytest.mark.integration
def test_the_variable_works_under_any_launcher(jobs):
    [outcome] = jobs.run(splits_and_dies, 2, timeout=None, takeover="gloo,nccl", ranks=[0])
    assert outcome.value == (1,), outcome.traceback


class OnGpu(torch.Tensor):
    is_cuda = True


def hands_gpu_tensors_to_gloo(rank, world_size, init_method):
    _cuda.has_gpus = lambda: True
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size)
    tensor = torch.ones(2).as_subclass(OnGpu)
    dist.all_reduce(tensor)
    all_reduce()
    return tensor.tolist(), dist.group.WORLD._get_sequence_number_for_group()


def test_a_gloo_groups_cuda_tensors_stay_on_gloo(jobs):
    outcomes = jobs.run(hands_gpu_tensors_to_gloo, 2, timeout=None, takeover="gloo")
    assert [outcome.value or outcome.traceback for outcome in outcomes] == [([2, 2], 1)] * 2
