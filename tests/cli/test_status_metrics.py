"""`hangless status --prometheus` on real jobs, on made-up wide ones, and on event files."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch.distributed as dist
from command_line import COMMAND, LIMIT
from jobs import LONG, all_reduce, caught, is_waiting, monitors_of, until
from launched import FORKED, hangless_run
from msgspec.structs import replace
from scraping import Host, event
from two_jobs import both_jobs

import hangless
from hangless.cli.status import _source
from hangless.cli.status._jobs import RunningJob
from hangless.cli.status._source import SnapshotReading, SnapshotSource
from hangless.cli.status.metrics import _metrics
from hangless.record._events import EventKind
from hangless.record._snapshot import JobSnapshot, Kind, Membership, Operation, RankSnapshot, State
from hangless.record._verdict import Area, Cause
from hangless.telemetry._files import append_event, own_event_files


@pytest.fixture
def host(jobs, monkeypatch):
    return Host(jobs, monkeypatch)


def scrape_when(host, condition, *words):
    """The first output for which the condition holds, with all monitors answering."""

    def look():
        scrape = host.scrape(*words)
        is_whole = scrape.all("job_collectives_total") and not scrape["read_problems"]
        return is_whole and condition(scrape) and scrape

    return until(look)


def test_with_no_job_it_prints_valid_metrics_and_leaves_nothing(host):
    before = time.time()
    scrape = host.scrape()
    assert before <= scrape["collected_timestamp_seconds"] <= time.time()
    assert [scrape[name] for name in ("recent_verdicts", "recent_restarts", "read_problems")] == [0, 0, 0]
    assert [sample.labels for sample in scrape.samples] == [{"user": psutil.Process().username()}] * 4
    assert (scrape.warnings, host.root.exists(), host.default_root.exists()) == ("", False, False)
    scrape.check()


def rests_between_calls(rank, folder):
    for name in ("first", "second"):
        with hangless.grace(LONG, "resting"):
            (folder / f"{name}-{rank}").touch()
            until((folder / name).exists)
        for _ in range(5):
            all_reduce()
    (folder / f"third-{rank}").touch()
    until((folder / "third").exists)


def test_a_healthy_job_shows_its_progress_and_its_graces(host, jobs, tmp_path):
    let_go_at = time.monotonic()
    ranks = jobs.start(rests_between_calls, 2, tmp_path)
    host.pids += ranks.pids
    scrapes = []
    for name in ("first", "second", "third"):
        until(lambda name=name: len(list(tmp_path.glob(f"{name}-*"))) == 2)
        scrapes.append(scrape_when(host, bool))
        assert 0 < scrapes[-1]["job_quiet_seconds"] < time.monotonic() - let_go_at
        let_go_at = time.monotonic()
        (tmp_path / name).touch()
    assert [outcome.exit_code for outcome in ranks.wait(LIMIT)] == [0, 0]
    assert [scrape["job_collectives_total"] for scrape in scrapes] == [1, 6, 11]
    first, _, last = scrapes
    assert LONG - LIMIT < first["job_grace_seconds"] < LONG
    names = ("local_ranks", "longest_wait_seconds", "straggler_rank", "straggler_cost_ratio")
    assert [first[f"job_{name}"] for name in names] == [2, 0, -1, 0]
    assert last["job_grace_seconds"] == 0
    assert jobs.output() == ""
    assert host.scrape().all("job_local_ranks") == []
    last.check()


def slow_then_away(rank):
    for _ in range(16):
        time.sleep(0.05 * (rank == 2))
        all_reduce()
    time.sleep(LONG * (rank == 2))
    dist.barrier()


def is_stalled(scrape):
    seconds = min(scrape["job_longest_wait_seconds"], scrape["job_quiet_seconds"])
    return scrape["job_collectives_total"] == 17 and seconds > 0.2


@pytest.mark.parametrize("mode", ["backend", "watch"])
def test_a_stalled_job_shows_its_wait_and_its_straggler(host, jobs, watched, mode):
    host.pids += (watched if mode == "watch" else jobs).start(slow_then_away, 3).pids
    scrape = scrape_when(host, is_stalled)
    assert scrape["job_straggler_rank"] == 2
    assert 0 < scrape["job_straggler_cost_ratio"] <= 1
    assert not {"job", "instance"} & {label for sample in scrape.samples for label in sample.labels}
    scrape.check()


@pytest.mark.parametrize("hosts", ["aab"])
def test_a_job_on_several_hosts_is_measured_on_one_unless_it_is_named(host, jobs, monkeypatch):
    ranks = jobs.start(slow_then_away, 3)
    host.pids += ranks.pids
    until(lambda: is_waiting(ranks.pids[0], jobs.folder, "barrier") and len(jobs.monitors()) == 2)
    scrape = scrape_when(host, is_stalled)
    names = {sample.value: sample.labels["job_name"] for sample in scrape.all("job_local_ranks")}
    [straggler] = scrape.all("job_straggler_rank")
    assert (sorted(names), straggler.value, straggler.labels["job_name"]) == ([1, 2], 2, names[2])

    named = scrape_when(host, is_stalled, names[1])
    assert (named["job_local_ranks"], named["job_straggler_rank"]) == (1, 2)
    result = host.invoke(os.getpid())
    assert (result.exit_code, result.stdout, "fits several" in result.stderr) == (2, "", True)

    [monitor] = monitors_of(names[2])
    monkeypatch.setattr(_source, "_ACK_TIMEOUT", 0.1)
    monitor.suspend()
    try:
        partial = host.scrape()
    finally:
        monitor.resume()
    assert is_stalled(partial) and partial["read_problems"] == 1
    assert f"job {names[2]}: the monitor does not answer" in partial.warnings
    scrape.check()


def rests(process, side):
    time.sleep(LONG)


def test_a_side_group_is_a_job_with_a_role(host, jobs):
    host.pids += jobs.start(both_jobs, 4, rests, timeout=None).pids
    until(lambda: len(list(jobs.folder.glob("title-*"))) == 4)
    scrape = host.scrape()
    roles = sorted(sample.labels["job_role"] for sample in scrape.all("job_quiet_seconds"))
    assert roles == ["", "", 'side group "weights"']
    scrape.check()


def aborts_and_stays(rank, folder):
    if rank == 1:
        hangless.abort(reason="enough")
    caught(dist.barrier)
    (folder / f"failed-{rank}").touch()
    time.sleep(LONG)


def test_a_job_with_a_verdict_and_one_that_ends_meanwhile_are_no_errors(host, jobs, tmp_path, monkeypatch):
    ranks = jobs.start(aborts_and_stays, 2, tmp_path)
    host.pids += ranks.pids
    until(lambda: len(list(tmp_path.glob("failed-*"))) == 2)
    failed = scrape_when(host, bool)
    assert failed["job_local_ranks"] == 2

    found = _metrics.running_jobs()
    for process in ranks.processes:
        process.send_signal(signal.SIGKILL)
    jobs.output()
    gone = host.scrape(found[0].name)
    assert gone.all("job_local_ranks") == [] and "no running job has the name" in gone.warnings
    monkeypatch.setattr(_metrics, "running_jobs", lambda: found)
    ending = host.scrape()
    assert (ending.all("job_quiet_seconds"), ending["read_problems"], ending.warnings) == ([], 0, "")
    failed.check()


DIES_ONCE = """
import os
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if (dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, "0"):
    os.kill(os.getpid(), 9)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("words", [(), ("--watch",)], ids=["backend", "watch"])
def test_a_job_that_failed_and_was_restarted_shows_after_its_end(host, jobs, tmp_path, words):
    (tmp_path / "train.py").write_text(DIES_ONCE)
    started_at = time.time()
    ended = hangless_run(tmp_path, *FORKED, *words, "--max-restarts=1", "train.py")
    assert ended.returncode == 0, ended.stderr
    until(lambda: not jobs.monitors())
    host.root = jobs.folder
    scrape = host.scrape()
    assert (scrape["recent_verdicts"], scrape["recent_restarts"], scrape.warnings) == (1, 1, "")
    [last] = scrape.all("last_verdict_timestamp_seconds")
    assert last.labels["cause"] == "died" and started_at < last.value < time.time()
    assert scrape.all("job_local_ranks") == []
    scrape.check()


def made_up_job(size, slow):
    """Eight ranks share a host and a group. One is late for every call, and the others wait for it now."""
    world = Membership("w", "world", tuple(range(size)), issued=13, completed=12)
    ranks = []
    for rank in range(size):
        first = rank - rank % 8
        local = Membership(f"g{first}", str(first), tuple(range(first, first + 8)), issued=0, completed=0)
        late = 0.5 * (rank == slow)
        calls = [
            Operation(seq, "w", seq, Kind.BARRIER, State.DONE, issued_at=seq + late, finished_at=seq + 0.5)
            for seq in range(1, 13)
        ]
        if rank != slow:
            calls.append(Operation(13, "w", 13, Kind.BARRIER, issued_at=13.0, waiters=1, waited=7.0))
        groups = (replace(world, issued=12) if rank == slow else world, local)
        ranks.append(RankSnapshot(rank, f"node{first}", groups=groups, operations=tuple(calls)))
    return JobSnapshot(size, 20.0, tuple(ranks))


def show(monkeypatch, snapshots, **fields):
    """Has the command find these jobs, by name. One without a snapshot cannot be read."""

    def read(source, stacks):
        if snapshots[source._job.name] is None:
            raise ValueError("damaged")
        return SnapshotReading(snapshots[source._job.name], "monitor", 0.0)

    running = [
        RunningJob(name, job.world_size if job else 1, "", **fields) for name, job in snapshots.items()
    ]
    monkeypatch.setattr(_metrics, "running_jobs", lambda: running)
    monkeypatch.setattr(SnapshotSource, "read", read)


def test_the_series_are_the_same_for_any_size_and_any_straggler(host, monkeypatch):
    series = []
    for size, slow in ((8, 3), (8, 5), (2048, 1999)):
        show(monkeypatch, {"job": made_up_job(size, slow)})
        scrape = host.scrape()
        names = ("straggler_rank", "longest_wait_seconds", "quiet_seconds", "collectives_total")
        assert [scrape[f"job_{name}"] for name in names] == [slow, 7, 7, 12]
        assert scrape["job_straggler_cost_ratio"] == pytest.approx(6 / 11.5)
        series.append([(sample.name, sample.labels) for sample in scrape.samples])
    assert series[0] == series[1] == series[2]
    assert sum(name.startswith("hangless_job_") for name, _ in series[0]) == 7


def test_a_job_that_cannot_be_read_costs_only_its_own_figures(host, monkeypatch):
    show(monkeypatch, {"bad": None, "good": made_up_job(8, 3)})
    scrape = host.scrape()
    assert [sample.labels["job_name"] for sample in scrape.all("job_straggler_rank")] == ["good"]
    assert scrape["read_problems"] == 1 and "job bad: it cannot be read" in scrape.warnings
    assert host.scrape("good")["read_problems"] == 0


def test_text_in_a_label_stays_text(host, monkeypatch):
    text = 'é"} 1\nhangless_recent_verdicts{user="x"} 9\\'
    show(monkeypatch, {"job": made_up_job(8, 3)}, role=text + os.fsdecode(b"\xff"))
    scrape = host.scrape()
    assert scrape.all("job_local_ranks")[0].labels["job_role"] == text + "\\udcff"
    assert scrape["recent_verdicts"] == 0
    scrape.check()


def test_events_of_the_last_hour_count_once_from_every_root(host, monkeypatch, tmp_path):
    show(monkeypatch, {"job": made_up_job(8, 3)}, folder=str(tmp_path / "elsewhere/job"))
    died = event(age=10, cause=Cause.DIED, culprits=(1,), points_to=Area.HARDWARE)
    absent = event(age=3500, cause=Cause.ABSENT)
    others = [
        event(age=20, cause=Cause.DIED, culprits=(2,), points_to=Area.HARDWARE),
        event(age=3700, cause=Cause.MISMATCH),
        event(cause=Cause.ABORTED),  # The whole job was told to stop.
        event(EventKind.WARNING, cause=Cause.FROZEN),
        event(EventKind.RECOVERY),
        event(EventKind.RESTART, age=3700),
    ]
    for each in (died, *others):
        append_event(host.root, each)
    for each in (died, absent):
        append_event(host.default_root, each)
    append_event(tmp_path / "elsewhere", event(EventKind.RESTART, cause=Cause.DIED))
    append_event(tmp_path / "another host", event(cause=Cause.RAISED))
    own_event_files(tmp_path / "another host")[0].rename(host.root / f"events-far-{os.getuid()}.jsonl")

    scrape = host.scrape()
    assert (scrape["recent_verdicts"], scrape["recent_restarts"], scrape.warnings) == (3, 1, "")
    last = scrape.all("last_verdict_timestamp_seconds")
    assert {(sample.labels["cause"], sample.labels["points_to"]): sample.value for sample in last} == {
        ("died", "hardware"): died.time.timestamp(),
        ("absent", "unknown"): absent.time.timestamp(),
    }
    scrape.check()


def test_a_bad_line_or_file_costs_no_other_event(host):
    append_event(host.root, event(cause=Cause.DIED))
    [path] = own_event_files(host.root)
    path.write_bytes(path.read_bytes() + b'\xff{"cut off')
    append_event(host.root, event(cause=Cause.DIED))
    scrape = host.scrape()
    assert (scrape["recent_verdicts"], scrape["read_problems"], scrape.warnings) == (2, 0, "")

    append_event(host.root, replace(event(), version=99))
    os.mkfifo(path.with_stem(f"{path.stem}~1"))
    host.default_root.touch()
    scrape = host.scrape()
    assert (scrape["recent_verdicts"], scrape["read_problems"]) == (2, 3)
    for phrase in ("needs a newer hangless", "no plain file", "Not a directory"):
        assert phrase in scrape.warnings


@pytest.mark.parametrize("flag", ["--json", "--watch", "--stacks", "--pid=1"])
def test_a_flag_that_makes_no_sense_with_it_is_refused(host, flag):
    result = host.invoke(flag)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"cannot be used with {flag.partition('=')[0]}" in result.stderr


def test_without_the_library_it_names_the_extra(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    result = host.invoke()
    assert (result.exit_code, result.stdout) == (2, "")
    assert "pip install 'hangless[prometheus]'" in result.stderr


def test_it_loads_no_torch_and_ends_quietly_on_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "status", "--prometheus", "no such job"]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with open(writer, "wb") as pipe:
        ended = subprocess.run(
            command, stdout=pipe, stderr=subprocess.PIPE, env=env, text=True, timeout=LIMIT
        )
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "prometheus_client" in imported and "torch" not in imported
    assert (ended.returncode, "BrokenPipeError" in ended.stderr) == (141, False)
