"""`hangless explain` on what real jobs leave, and on what people make of it."""

import codecs
import contextlib
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from command_line import COMMAND, LIMIT, invoke, invoke_json, run
from jobs import until
from published import besides_events

import hangless
from hangless.cli.bench._monitors import JOB_MARK_VARIABLE, await_monitor, end_monitors, find_monitors
from hangless.diagnosis.rules._stalls import MIN_WAIT_AT_END
from hangless.record import _layout as layout
from hangless.record._reader import open_ledger
from hangless.testing.processes._launch import launch

HOSTILE = "[bold]red[/] \x1b]0;title\x07\x1b[2J\x9b :smile: é"


def load_batch():
    time.sleep(600)


def rank_2_sleeps(rank, world_size, init_method, timeout):
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    await_monitor()
    other = dist.new_group([0, 1], group_desc=HOSTILE)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
    if rank == 2:
        load_batch()
    with contextlib.suppress(hangless.CollectiveError):
        dist.all_reduce(torch.ones(4))
    if rank == 1:
        hangless.abort(other, HOSTILE)
    with contextlib.suppress(hangless.CollectiveError):
        dist.barrier(other)


@contextlib.contextmanager
def job(root, timeout):
    try:
        with launch(
            rank_2_sleeps, 3, timeout, env={"HANGLESS_DIR": str(root), JOB_MARK_VARIABLE: str(root)}
        ) as ranks:
            yield ranks
    finally:
        end_monitors(str(root))


def has_waited(root, rank, seconds):
    for path in root.glob(f"*/rank-{rank}.ledger"):
        with contextlib.suppress(layout.UnreadableError), contextlib.closing(open_ledger(path)) as ledger:
            return any(call.seq == 4 and call.waited > seconds for call in ledger.snapshot().operations)
    return False


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """The folder of a job that timed out on rank 2, and whose rank 1 then aborted another group."""
    root = tmp_path_factory.mktemp("reported")
    with job(root, 0.5) as ranks:
        ranks.wait(LIMIT, [0, 1])
    (folder,) = besides_events(root)
    return folder


@pytest.fixture(scope="module")
def killed_job(tmp_path_factory):
    """The folder of a job that got `kill -9`, monitor included, and what was said of it while it ran."""
    root = tmp_path_factory.mktemp("killed")
    with job(root, 600) as ranks:
        until(lambda: has_waited(root, 0, MIN_WAIT_AT_END) and has_waited(root, 1, MIN_WAIT_AT_END))
        while_running = invoke_json("explain", root, status=0), invoke("explain", root).stdout
        everyone = [*find_monitors(str(root)), *ranks.processes]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # Stopped first, so that none sees another die.
            for process in everyone:
                process.send_signal(number)
        ranks.wait(LIMIT)
    (folder,) = besides_events(root)
    return folder, while_running


@pytest.fixture
def killed(killed_job, tmp_path):
    """A copy of the killed job's folder, which the test may change."""
    return shutil.copytree(killed_job[0], tmp_path / killed_job[0].name)


def test_a_report_gives_its_verdicts_as_json(reported):
    found = invoke_json("explain", reported, status=1)
    assert (found["cause"], found["culprits"], found["source"]) == ("absent", [2], "report")
    assert found["message"].startswith("rank 2 did not come")
    assert [(later["cause"], later["culprits"]) for later in found["later_verdicts"]] == [("aborted", [1])]
    assert (found["running"], found["other_jobs"], found["warnings"]) == (False, 0, [])


def test_a_report_is_shown_in_full(reported):
    verdicts, in_full = invoke("explain", reported / "report.json").stdout.split("\nIn full\n")
    assert verdicts.startswith("rank 2 did not come")
    assert "\nLater\n" in verdicts
    assert in_full.count("waiting in all_reduce") == 2
    assert in_full.count("operations 1-3") == 3
    assert f"{__file__}:{load_batch.__code__.co_firstlineno + 1} in load_batch" in in_full


def test_bare_ledgers_name_the_rank_that_slept(killed):
    assert not (killed / "report.json").exists()
    found = invoke_json("explain", killed, status=1)
    assert (found["cause"], found["culprits"], found["source"]) == ("absent", [2], "ledgers")
    assert (found["running"], found["missing_ranks"], found["warnings"]) == (False, [], [])
    assert invoke("explain", killed).stdout.count("ended while waiting in all_reduce") == 2


def test_a_wait_in_a_running_job_is_no_fault(killed_job):
    found, text = killed_job[1]
    assert (found["cause"], found["culprits"], found["running"]) == (None, [], True)
    assert "still running" in text
    assert text.count("waiting in all_reduce") == 2


def test_files_are_known_by_content(killed, reported, tmp_path):
    for number, path in enumerate(sorted(killed.iterdir())):
        path.rename(killed / f"attachment {number}.json")
    (killed / "train.log").write_text("not ours")
    (killed / "config.json").write_text('{"lr": 0.1}')
    found = invoke_json("explain", killed, status=1)
    assert (found["culprits"], len(found["files"]), found["warnings"]) == ([2], 3, [])
    disguised = shutil.copy(reported / "report.json", tmp_path / "rank-0.ledger")
    assert invoke_json("explain", disguised, status=1)["source"] == "report"


def test_the_folder_above_gives_the_newest_job(killed, reported, tmp_path):
    shutil.copytree(killed, tmp_path / "20010101-000000-00000000")
    shutil.copytree(reported, tmp_path / "29990101-000000-00000000")
    (tmp_path / "29990102-000000-00000000").mkdir()
    found = invoke_json("explain", status=1, HANGLESS_DIR=str(tmp_path))
    assert (found["job"], found["other_jobs"]) == (reported.name, 2)
    assert "2 older jobs" in invoke("explain", tmp_path).stdout


def test_ledgers_of_different_jobs_are_not_mixed(killed, reported):
    found = invoke_json("explain", killed / "rank-0.ledger", reported / "rank-1.ledger", status=1)
    assert (len(found["files"]), len(found["missing_ranks"]), found["other_jobs"]) == (1, 2, 1)


def test_a_bad_file_among_good_ones_is_a_warning(killed):
    os.truncate(killed / "rank-1.ledger", 5000)
    result = invoke("explain", killed, killed / "typo", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["missing_ranks"] == [1]
    for part in ("rank-1.ledger: a ledger that is cut off", "typo: No such file", "no ledger of rank 1"):
        assert part in result.stderr


def test_a_broken_report_leaves_the_ledgers(reported, tmp_path):
    folder = shutil.copytree(reported, tmp_path / "job")
    os.truncate(folder / "report.json", 300)
    found = invoke_json("explain", folder, status=1)
    assert (found["cause"], found["culprits"], found["source"]) == ("absent", [2], "ledgers")
    assert "report.json: not a whole hangless report" in found["warnings"][0]


def test_half_written_records_and_notes_are_skipped(killed):
    path = killed / "rank-1.ledger"
    with contextlib.closing(open_ledger(path)) as ledger:
        notes_end = ledger.header().notes_end
    data = bytearray(path.read_bytes()[: notes_end - 3])
    data[layout.HEADER_BYTES + layout.RECORD_BYTES + 8] ^= 0xFF
    path.write_bytes(data)
    found = invoke_json("explain", killed, status=1)
    assert 2 in found["culprits"]
    assert "rank-1.ledger: cut off" in found["warnings"][0]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("latin-1"),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))).encode(),
    ],
    ids=["bom", "crlf", "utf-16", "big-endian", "no-bom", "code-page", "key-order"],
)
def test_a_report_that_was_saved_again_opens(reported, tmp_path, save):
    report = json.loads((reported / "report.json").read_bytes())
    (tmp_path / "saved").write_bytes(save(json.dumps(report, indent=2, ensure_ascii=False)))
    assert invoke_json("explain", tmp_path / "saved", status=1)["message"] == report["verdict"]["message"]


def header(version, capacity, notes_end):
    return struct.pack("<8sII9Q", layout.MAGIC, version, capacity, 0, notes_end, *[0] * 7)


def sparse(path):
    path.write_bytes(header(1, 1, 2**33))
    os.truncate(path, 2**33)


UNUSABLE = {
    "No such file": lambda path: None,
    "an empty file": lambda path: path.touch(),
    "not a regular file": os.mkfifo,
    "no hangless report or ledger": os.mkdir,
    "neither a hangless report nor": lambda path: path.write_bytes(bytes(range(256)) * 99),
    "a ledger that is cut off": lambda path: path.write_bytes(header(1, 2**32 - 1, 2**64 - 1)),
    "a ledger of format version 9": lambda path: path.write_bytes(header(9, 1, 0)),
    "a report of format version 9": lambda path: path.write_text(
        '{"format": "hangless-report", "version": 9}'
    ),
    "not a whole": lambda path: path.write_text('{"format": "hangless-report", "x": ' + "[" * 100_000),
    "larger than the limit": sparse,
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_unusable_input_is_named_with_the_reason(tmp_path, reason):
    UNUSABLE[reason](tmp_path / "input")
    result = invoke("explain", tmp_path / "input", "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"{tmp_path / 'input'}: {reason}" in result.stderr


def test_a_pipe_with_a_ledgers_name_is_not_opened(killed):
    os.mkfifo(killed / "rank-7.ledger")
    assert "rank-7.ledger: not a regular file" in invoke_json("explain", killed, status=1)["warnings"][0]


def test_an_impossible_world_size_is_refused(reported, tmp_path):
    report = json.loads((reported / "report.json").read_bytes())
    report["snapshot"]["world_size"] = 2**60
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert invoke("explain", tmp_path).exit_code == 2


def test_with_nothing_left_it_says_so(tmp_path):
    result = invoke("explain", HANGLESS_DIR=str(tmp_path / "none"))
    assert result.exit_code == 2
    assert "no job has left anything" in result.stderr


def test_text_from_a_job_cannot_act_on_the_terminal(reported, tmp_path):
    report = json.loads((reported / "report.json").read_bytes())
    report["job"] = report["verdict"]["message"] = report["snapshot"]["ranks"][0]["host"] = HOSTILE
    (tmp_path / "report.json").write_text(json.dumps(report))
    for words in ([], ["--json"]):
        result = run("explain", tmp_path, tmp_path / "\x1b[2J", *words, PYTHONIOENCODING="ascii")
        assert result.returncode == 1
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
        assert "[bold]red[/]" in result.stdout
        assert ":smile:" in result.stdout


@pytest.mark.parametrize(("no_color", "styled"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_told_otherwise(reported, no_color, styled):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
    with subprocess.Popen([*COMMAND, "explain", reported], stdout=theirs, env=env):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # How a terminal ends.
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    assert b"rank 2 did not come" in output
    assert (b"\x1b" in output) == styled


def test_a_closed_pipe_ends_it_quietly(reported):
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run([*COMMAND, "explain", reported], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (141, b"")


def test_it_imports_no_torch(reported, killed):
    for words in (["--help"], ["--version"], ["bench", "faults", "-h"], ["explain", reported, killed]):
        result = run(*words, PYTHONPROFILEIMPORTTIME="1")
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.stdout
        assert "typer" in imported
        assert "torch" not in imported
