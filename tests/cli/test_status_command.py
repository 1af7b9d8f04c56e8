"""`hangless status` on real jobs. Other tests' jobs may be running, so each test names its own."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import time
from unittest import mock

import psutil
import pytest
import torch.distributed as dist
from command_line import COMMAND, invoke, invoke_json
from jobs import LIMIT, LONG, all_reduce, caught, hold_the_gil_asleep, is_waiting, line_of, monitors_of, until

import hangless
from hangless.cli.status import _jobs, _source
from hangless.record._report import read_report


def await_file(path):
    until(path.exists)


def slow_then_away(rank, gate):
    for _ in range(16):
        if rank == 2:
            time.sleep(0.05)
        all_reduce()
    if rank == 2:
        await_file(gate)
    dist.barrier()


def start(jobs, scenario, size, *args, waiting, **settings):
    """Start a job, and return once each rank in `waiting` is blocked in a call of the kind given there."""
    ranks = jobs.start(scenario, size, *args, **settings)
    until(lambda: all(is_waiting(ranks.pids[rank], jobs.folder, kind) for rank, kind in waiting.items()))
    return ranks


def from_monitor(pid, *words):
    """Ask for the status until all hosts' monitors answer, as they may be slower to start than the job."""

    def ask():
        answer = invoke_json("status", pid, *words, status=0)
        silent = any(rank["state"] == "unreachable" for rank in answer["ranks"])
        return answer["source"] == "monitor" and not silent and answer

    return until(ask)


def states(answer):
    return [(rank["state"], rank["waits_for"]) for rank in answer["ranks"]]


@contextlib.contextmanager
def stopped(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.parametrize("hosts", ["", "aab"])
def test_it_shows_waits_stacks_and_the_straggler_and_leaves_no_trace(jobs, tmp_path, hosts):
    gate = tmp_path / "gate"
    ranks = start(jobs, slow_then_away, 3, gate, waiting={0: "barrier", 1: "barrier"})
    for pid in ranks.pids[::2]:
        answer = from_monitor(pid, "--stacks")
        assert states(answer) == [("waiting", [2]), ("waiting", [2]), ("running", [])]
        assert [rank["pid"] for rank in answer["ranks"]] == ranks.pids
        call = answer["ranks"][0]["operation"]
        assert (call["kind"], call["number"]) == ("barrier", 18)
        assert f"{os.path.basename(call['file'])}:{call['line']}" == line_of(slow_then_away, "barrier")
        assert answer["ranks"][0]["seconds"] > 0.05
        assert answer["straggler"]["rank"] == 2
        assert 0.3 < answer["straggler"]["cost_seconds"] < answer["straggler"]["window_seconds"]
        [own] = [branch for branch in answer["stacks"] if "in await_file" in str(branch["frames"])]
        assert own["ranks"] == [2]
        assert answer["warnings"] == []
    text = invoke("status", ranks.pids[1], "--stacks").stdout
    for phrase in ("ranks 0-1: waiting", "for rank 2", "Straggler: rank 2", "in await_file"):
        assert phrase in text
    assert "\x1b" not in text

    if hosts:
        [far] = monitors_of(from_monitor(ranks.pids[2])["job"])
        with stopped([far]):
            answer = invoke_json("status", ranks.pids[0], status=0)
        assert states(answer) == [("waiting", [2]), ("waiting", [2]), ("unreachable", [])]
        assert answer["warnings"] == ["no answer from the host of rank 2"]
    gate.touch()
    assert [outcome.exit_code for outcome in ranks.wait(LIMIT)] == [0, 0, 0]
    assert jobs.output() == ""
    assert not list(jobs.folder.glob("*/*"))


def one_holds_the_gil(rank):
    if rank == 1:
        hold_the_gil_asleep(LONG)
    dist.barrier()


def test_a_frozen_rank_is_signalled_only_for_stacks_and_a_silent_monitor_is_not_needed(jobs):
    ranks = start(jobs, one_holds_the_gil, 2, waiting={0: "barrier"})
    expected = [("waiting", [1]), ("holding the GIL", [])]
    until(lambda: states(from_monitor(ranks.pids[0])) == expected)
    # Asleep in C, its main thread would wake for a signal or a pause.
    switches = psutil.Process(ranks.pids[1]).num_ctx_switches()
    assert from_monitor(ranks.pids[0])["stacks"] is None
    with stopped(jobs.monitors()), mock.patch.object(_source, "_ACK_TIMEOUT", 0.1):
        answer = invoke_json("status", ranks.pids[0], "--stacks", status=0)
    assert psutil.Process(ranks.pids[1]).num_ctx_switches() == switches
    assert (answer["source"], states(answer)[0]) == ("ledgers", expected[0])
    assert answer["warnings"] == ["the monitor does not answer, so this is from the ledgers, without stacks"]
    assert "in hold_the_gil_asleep" in str(from_monitor(ranks.pids[0], "--stacks")["stacks"])


def away(rank, gate):
    if rank == 1:
        await_file(gate)
    dist.barrier()


def test_jobs_are_listed_and_picked(jobs, tmp_path, monkeypatch):
    pids = []
    monkeypatch.setattr(_jobs, "own_processes", lambda: pids)
    result = invoke("status")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "no hangless job running" in result.stderr

    first = start(jobs, away, 2, tmp_path / "gate", waiting={0: "barrier"})
    pids += first.pids
    name = invoke_json("status", status=0)["job"]
    second = jobs.start(away, 2, tmp_path / "gate", dir=jobs.folder / "elsewhere")
    until(lambda: is_waiting(second.pids[0], jobs.folder / "elsewhere", "barrier"))
    pids += second.pids
    listed = invoke_json("status", status=0)["jobs"]
    assert sorted(pid for job in listed for pid in job["pids"].values()) == sorted(pids)
    assert name in invoke("status").stdout
    for wanted in (name, name[:-1], name[-8:], first.pids[1]):
        assert invoke_json("status", wanted, status=0)["job"] == name
    problems = {name[:4]: "fits several", os.getpid(): "fits several", "x\x1b": "no running job"}
    for wanted, problem in {**problems, "--watch": "which job", "--interval=0": "not from"}.items():
        result = invoke("status", wanted)
        assert (result.exit_code, problem in result.stderr) == (2, True), result.output


def abort_at(rank, gate, end):
    if rank == 1:
        await_file(gate)
        hangless.abort(reason="enough")
    caught(dist.barrier)
    await_file(end)


@contextlib.contextmanager
def watching(pid, *words, stdout=subprocess.PIPE, **env):
    command = [*COMMAND, "status", str(pid), "--watch", "--interval=0.1", *words]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | env) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(fd, text):
    data = b""
    deadline = time.monotonic() + LIMIT
    while text not in data:
        assert select.select([fd], [], [], max(0, deadline - time.monotonic()))[0], data
        more = os.read(fd, 2**16)
        assert more, data
        data += more
    return data


def test_a_watch_ends_with_its_job_and_tells_the_verdict(jobs, tmp_path):
    gate = tmp_path / "gate"
    end = tmp_path / "end"
    ranks = start(jobs, abort_at, 2, gate, end, waiting={0: "barrier"})
    from_monitor(ranks.pids[0])
    with watching(ranks.pids[0], "--json") as watch:
        output = read_until(watch.stdout.fileno(), b'"waiting"')
        gate.touch()
        output += read_until(watch.stdout.fileno(), b'"aborted"')
        assert "enough" in invoke_json("status", ranks.pids[0], status=1)["message"]
        end.touch()
        rest, errors = watch.communicate(timeout=LIMIT)
    last = [json.loads(line) for line in (output + rest).splitlines()][-1]
    assert (watch.returncode, errors) == (1, b"")
    assert (last["running"], last["cause"], last["culprits"]) == (False, "aborted", [1])


def abort_with_no_long_wait(rank, ready, gate):
    (ready / str(rank)).touch()
    await_file(gate)
    abort_at(rank, gate, gate)


def test_the_stacks_that_status_takes_stay_out_of_the_report(jobs, tmp_path):
    gate = tmp_path / "gate"
    ranks = jobs.start(abort_with_no_long_wait, 2, tmp_path, gate)
    until(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
    assert from_monitor(ranks.pids[0], "--stacks")["stacks"]
    taken_by = time.monotonic()
    gate.touch()
    ranks.wait(LIMIT)
    [report] = map(read_report, jobs.folder.glob("*/report.json"))
    assert all(rank.stacks.taken_at > taken_by for rank in report.snapshot.ranks if rank.stacks)


def test_a_watch_on_a_terminal_in_a_closed_pipe_and_to_a_clean_end(jobs, tmp_path):
    ranks = start(jobs, away, 2, tmp_path / "gate", waiting={0: "barrier"})
    pid = ranks.pids[0]
    from_monitor(pid)
    screen, terminal = pty.openpty()
    with (
        open(screen, "rb"),
        open(terminal, "wb"),
        watching(pid, stdout=terminal, TERM="xterm", NO_COLOR="1") as shown,
        watching(pid, "--json") as cut,
        watching(pid) as piped,
    ):
        frame = read_until(screen, b"Straggler")
        assert frame.startswith(b"\x1b[H\x1b[J") and b"\x1b" not in frame.replace(b"\x1b[H\x1b[J", b"")
        shown.send_signal(signal.SIGINT)
        assert (shown.wait(LIMIT), shown.stderr.read()) == (130, b"")
        cut.stdout.close()
        assert (cut.wait(LIMIT), cut.stderr.read()) == (141, b"")
        output = read_until(piped.stdout.fileno(), b"Straggler")
        (tmp_path / "gate").touch()
        output += piped.communicate(timeout=LIMIT)[0]
    assert piped.returncode == 0
    assert output.endswith(b"The job has ended.\n") and b"\x1b" not in output
    assert jobs.output() == ""


def test_a_watch_tells_of_a_job_whose_ranks_were_killed_before_any_verdict(jobs, tmp_path):
    ranks = start(jobs, away, 2, tmp_path / "gate", waiting={0: "barrier"})
    from_monitor(ranks.pids[0])
    with watching(ranks.pids[0], "--json") as watch:
        output = read_until(watch.stdout.fileno(), b'"waiting"')
        ranks.processes[0].send_signal(signal.SIGSTOP)
        ranks.processes[1].send_signal(signal.SIGKILL)
        output += read_until(watch.stdout.fileno(), b'"dead"')
        ranks.processes[0].send_signal(signal.SIGKILL)
        output += watch.communicate(timeout=LIMIT)[0]
    last = json.loads(output.splitlines()[-1])
    [report] = map(read_report, jobs.folder.glob("*/report.json"))
    assert (watch.returncode, last["healthy"], last["message"]) == (1, False, report.verdict.message)
