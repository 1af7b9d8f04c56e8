"""`hangless bench` and `hangless bench faults`. What they measure is not asserted, only that they do."""

import contextlib
import dataclasses
import math
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from command_line import COMMAND, LIMIT, invoke, invoke_json, run
from jobs import until

from hangless import Cause
from hangless.cli.bench import _bench, _costs
from hangless.cli.bench._jobs import BACKENDS
from hangless.cli.bench._workloads import WORKLOADS
from hangless.cli.demo._faults import FAULTS
from hangless.cli.demo._freezer import freeze_threads
from hangless.cli.demo._play import CallResult, FaultRun, play
from hangless.cli.demo._scoring import is_right, score


def test_bench_times_every_operation_and_the_costs():
    found = invoke_json("bench", "--quick", "--no-mpi", "--ranks", "3", "--sizes", "8,12 KiB", status=0)
    assert [t["operation"] for t in found["timings"]] == [name for name in WORKLOADS for _ in range(4)][:-3]
    buses = {"all_reduce": 4 / 3, "broadcast": 1, "send_recv": 1, "round_trip": 2}
    for timing in found["timings"][:-1]:
        seconds = timing["seconds"]
        size = timing["bytes"]
        assert size in (8 if timing["operation"] in buses else 12, 12288)
        assert timing["speedup"]["gloo"] == seconds["gloo"] / seconds["hangless"]
        bus = buses.get(timing["operation"], 2 / 3)
        assert timing["bus_bandwidth"] == pytest.approx(
            {name: size * (bus if name != "memcpy" else 1) / seconds[name] for name in (*BACKENDS, "memcpy")}
        )
        assert ("empty" in seconds, timing["wrong"]) == (timing["operation"] == "all_reduce", [])
    costs = {"waiting_rank_cpu", "monitor_cpu", "monitor_memory", "monitor_start", "import_time"}
    assert found["costs"].keys() == costs
    assert all(0 < cost["value"] < math.inf for cost in found["costs"].values())


def test_bench_prints_tables(monkeypatch):
    # The test above measures the costs in full. Here they only have to fill their table.
    monkeypatch.setattr(_bench, "measure_costs", lambda seconds, imports: _costs.measure_costs(0.1, imports))
    monkeypatch.setattr(_costs, "_time_entry_point", lambda: 0.01)
    words = "--quick --no-mpi --ops broadcast,barrier --dtypes bfloat16 --ranks 2 --sizes 4k"
    result = invoke("bench", *words.split())
    assert (result.exit_code, result.stderr) == (0, "")
    assert ["bfloat16", "4", "KiB"] in [line.split()[:3] for line in result.stdout.splitlines()]
    assert "barrier on 2 ranks" in result.stdout
    assert "import torch" in result.stdout


@pytest.mark.ranks(3)
@pytest.mark.parametrize("operation", [name for name in WORKLOADS if name != "barrier"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_wrong_element_is_seen(operation, dtype):
    workload = WORKLOADS[operation](30_000, dtype, dist.get_rank(), 3)
    workload.reset()
    workload.on_torch(dist.group.WORLD)()
    assert workload.is_right()
    workload.input[2000] += 1
    workload.output[2000] += 1
    assert not workload.is_right()


def test_asking_for_open_mpi_without_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    result = invoke("bench", "--mpi", "--sizes", 8)
    assert (result.exit_code, "the mpi extra" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ranks 1", "from 2 to 64"),
        ("--ranks 2,x", "'x' is not a number"),
        ("--sizes 4MB", "'4MB' is not a size"),
        ("--sizes 6", "multiple of 4"),
        ("--ops gather", "choose from all_reduce"),
        ("--dtypes int8", "not float32 or bfloat16"),
        ("--sizes 0", "above 0"),
        ("--sizes 999999GiB", "GiB of memory"),
        ("--json faults", "go after"),
        ("faults --timeout nan", "from 1 to 3600"),
        ("faults kiled", "choose from killed"),
    ],
)
def test_bad_arguments_are_named(words, message):
    result = invoke("bench", *words.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_lists_may_be_given_with_spaces():
    assert "'65' is not a number" in run("bench", "--sizes", 8, 16, "--ranks", 2, 4, 65).stderr


@pytest.mark.parametrize("fault", FAULTS.values(), ids=list(FAULTS))
def test_each_fault_gets_its_verdict(fault):
    needs_timeout = fault.target(1) > fault.target(0)
    result = score(fault, play(fault, "hangless", 1 if needs_timeout else 30))
    if result.outcome == "not played":
        pytest.skip(result.reason)
    assert is_right(fault, result), result
    assert tuple(result.errors) == fault.waiting


def test_faults_are_played_on_gloo_too():
    found = invoke_json(
        "bench", "faults", "killed", "wrong-op", "--timeout", 30, status=0, HANGLESS_TIMEOUT="x"
    )
    killed, wrong_op = (fault["backends"] for fault in found["faults"])
    assert (killed["hangless"]["cause"], killed["hangless"]["named"]) == ("died", True)
    assert (killed["gloo"]["outcome"], killed["gloo"]["named"]) == ("raised", False)
    assert (wrong_op["gloo"]["outcome"], wrong_op["gloo"]["seconds"]) == ("wrong result", None)


def test_a_wrong_verdict_fails_the_command(monkeypatch):
    monkeypatch.setitem(FAULTS, "killed", dataclasses.replace(FAULTS["killed"], cause=Cause.EXITED))
    result = invoke("bench", "faults", "killed", "--timeout", 30)
    assert result.exit_code == 1
    assert "died" in result.stdout
    assert "killed: not every waiting rank" in result.stderr


@pytest.mark.parametrize(
    ("texts", "named"),
    [
        (["Rank 2 failed to pass monitoredBarrier", "[Rank 1]: Ranks 2 failed"], True),
        (["Rank 2 failed", "Connection closed by peer [127.0.0.1]:2"], False),
        (["Ranks 1, 2 failed", "Rank 2 failed"], False),
    ],
)
def test_a_plain_exception_names_the_culprit_only_if_it_gives_no_other_rank(texts, named):
    result = score(
        FAULTS["asleep"], FaultRun(1, {rank: CallResult(2 + rank, text) for rank, text in enumerate(texts)})
    )
    assert (result.named, result.seconds) == (named, 2)


def test_ranks_without_an_exception_are_reported_as_they_ended():
    seen = {0: CallResult(2, "timed out")}
    assert score(FAULTS["asleep"], FaultRun(1, seen, crashed=[1])).outcome == "crashed"
    assert score(FAULTS["asleep"], FaultRun(1, seen, blocked=[1])).outcome == "still blocked"


def processes_using(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(folder):
                found.append(process)
    return found


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    with subprocess.Popen(
        [*COMMAND, "bench", "--no-mpi", "--sizes", "64MiB"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as command:
        try:
            until(lambda: any(tmp_path.glob("*/*/rank-1.ledger")) and len(processes_using(tmp_path)) >= 5)
            command.send_signal(signal.SIGINT)
            _, errors = command.communicate(timeout=LIMIT)
        finally:
            command.kill()
    assert (command.returncode, errors) == (130, b"")
    assert processes_using(tmp_path) == []
    assert list(tmp_path.glob("hangless*")) == []


def with_the_engine_already_traced(setup):
    with contextlib.suppress(PermissionError):
        _tracer = freeze_threads("hangless-shm")  # A thread can have only one tracer.
    FAULTS["engine-stuck"].culprit_action(setup)


def test_where_ptrace_is_refused_the_fault_is_not_played():
    fault = dataclasses.replace(FAULTS["engine-stuck"], culprit_action=with_the_engine_already_traced)
    result = score(fault, play(fault, "hangless", 30))
    assert result.outcome == "not played"
    assert "ptrace is refused" in result.reason
