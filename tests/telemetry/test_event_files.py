"""The event files: their limits, several writers, and the released format."""

import json
import multiprocessing
import os
import threading
import time
from pathlib import Path

import pytest
from command_line import invoke
from published import ECC_ERROR, events_in

from hangless.record import _folders as folders
from hangless.record._event_settings import EventSettings
from hangless.record._events import EventKind, decode_event, encode_event, new_event
from hangless.record._layout import UnreadableError
from hangless.record._versions import NewerFormatError
from hangless.telemetry import _files, _publisher
from hangless.telemetry._files import append_event, event_files, own_event_files
from hangless.telemetry._origin import scheduler_job
from hangless.telemetry._reading import read_events

SAMPLES = sorted((Path(__file__).parent / "samples").iterdir())


def warning(text):
    return new_event(EventKind.WARNING, text)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_every_released_format_opens_whole(sample):
    """A sample is never written again. A new version gets a new file."""
    lines = sample.read_bytes().splitlines()
    assert {json.loads(line)["kind"] for line in lines} == {"warning", "verdict", "restart", "recovery"}
    for line in lines:
        assert json.loads(line).items() <= json.loads(encode_event(decode_event(line))).items()


def test_a_field_that_was_added_later_is_ignored_and_a_newer_version_is_refused():
    event = warning("text")
    stored = json.loads(encode_event(event))
    assert decode_event(json.dumps(stored | {"added": 1})) == event
    with pytest.raises(NewerFormatError, match="Upgrade hangless"):
        decode_event(json.dumps(stored | {"version": 2, "kind": []}))


@pytest.mark.parametrize(
    "line", [b"", b"[]", b"\xff", b'{"format": "hangless-event", "version": 1}', b"[" * 9999]
)
def test_what_is_no_event_is_refused(line):
    with pytest.raises(UnreadableError, match="not a whole hangless event"):
        decode_event(line)


def test_any_text_stays_one_line():
    event = warning('a\nb\r\u2028\x1b"\udcff')
    line = encode_event(event)
    assert (line.decode("ascii").splitlines(), decode_event(line)) == ([line.decode()[:-1]], event)


def test_a_line_that_was_cut_off_costs_no_other(tmp_path):
    append_event(tmp_path, warning("cut off"))
    [file] = event_files(tmp_path)
    os.truncate(file, 50)
    append_event(tmp_path, warning("whole"))
    events, problems = read_events(file.read_bytes().splitlines())
    assert ([each.message for each in events], len(problems)) == (["whole"], 1)


def _append_many(root, writer):
    _files.MAX_FILE_BYTES = 20_000
    for number in range(100):
        append_event(root, warning(f"{writer} {number}"))


def test_a_line_that_is_still_being_written_is_not_taken_for_cut_off(tmp_path):
    line = b"x" * 2**22 + b"\n"  # So long that the file is seen to grow.
    with (tmp_path / "events").open("a+b", buffering=0) as file:
        for _ in range(20):
            file.truncate(0)
            writer = threading.Thread(target=file.write, args=(line,))
            writer.start()
            size = 0
            while not size:
                size = os.fstat(file.fileno()).st_size
            is_cut_off = _files._is_cut_off(file.fileno(), size)
            writer.join()
            assert not is_cut_off


def test_writers_lose_nothing_while_files_are_put_aside(tmp_path):
    context = multiprocessing.get_context("spawn")
    writers = [context.Process(target=_append_many, args=(tmp_path, writer)) for writer in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    expected = sorted(f"{writer} {number}" for writer in range(3) for number in range(100))
    assert sorted(each["message"] for each in events_in(tmp_path)) == expected
    assert own_event_files(tmp_path) == event_files(tmp_path) != event_files(tmp_path)[:1]


def test_the_oldest_events_go_at_the_limit_of_size(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "MAX_FILE_BYTES", 2000)
    monkeypatch.setattr(_files, "MAX_KEPT_BYTES", 10_000)
    for number in range(200):
        append_event(tmp_path, warning(str(number)))
    assert 7000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 10_000
    kept = [int(each["message"]) for each in events_in(tmp_path)]
    assert kept == list(range(kept[0], 200))


def test_old_files_go_but_nothing_of_other_users_or_programs(tmp_path):
    names = ["events-gone-0.jsonl", "events-theirs-1.jsonl", "events.jsonl", "events-recent-0.jsonl"]
    for name in names:
        (tmp_path / name).write_text("{}\n")
        age = _files.MAX_KEPT_SECONDS + (-100 if "recent" in name else 100)
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    if os.getuid() == 0:
        os.chown(tmp_path / names[1], 1, 1)
    append_event(tmp_path, warning("new"))
    assert [(tmp_path / name).exists() for name in names] == [False, os.getuid() == 0, True, True]


def test_the_pruning_of_jobs_keeps_the_events_and_their_root(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_KEPT_JOBS", 0)
    root = tmp_path / f"hangless-{os.getuid()}"
    os.close(folders.create_ledger_file(root / folders.new_job_name(), 0))
    append_event(root, warning("kept"))
    folders.prune(root)
    assert (folders.job_folders(root), [each["message"] for each in events_in(root)]) == ([], ["kept"])


def test_explain_does_not_take_events_for_a_log(tmp_path):
    append_event(tmp_path, new_event(EventKind.VERDICT, f"[rank1]: RuntimeError: {ECC_ERROR}"))
    in_folder, by_name = invoke("explain", tmp_path), invoke("explain", *event_files(tmp_path))
    assert (in_folder.exit_code, by_name.exit_code, "ECC" in in_folder.output) == (2, 2, False)
    assert "these are events, which hangless offenders reads" in by_name.output


def test_a_link_in_the_files_place_is_not_followed(tmp_path):
    append_event(tmp_path, warning("first"))
    [file] = event_files(tmp_path)
    file.unlink()
    file.symlink_to(tmp_path / "other")
    with pytest.raises(OSError, match="symbolic links"):
        append_event(tmp_path, warning("second"))
    assert not (tmp_path / "other").exists()


def test_a_disk_that_hangs_does_not_hold_the_publisher_up(tmp_path, monkeypatch):
    disk_is_back = threading.Event()

    def append_late(root, event):
        disk_is_back.wait()
        append_event(root, event)

    monkeypatch.setattr(_publisher, "append_event", append_late)
    publisher = _publisher.Publisher(EventSettings(root=str(tmp_path)), pytest.fail)
    for number in range(3):
        publisher.record_warning(str(number))
    assert events_in(tmp_path) == []
    disk_is_back.set()
    publisher.close()
    assert [each["message"] for each in events_in(tmp_path)] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"JOB_NAME": "nightly"}, (None, None)),
        ({"SLURM_JOB_ID": "7", "KUBERNETES_SERVICE_HOST": "api"}, ("slurm", "7")),
        ({"PBS_JOBID": "8.server"}, ("pbs", "8.server")),
        ({"LSB_JOBID": "9"}, ("lsf", "9")),
        ({"KUBERNETES_SERVICE_HOST": "api"}, ("kubernetes", None)),
        ({"KUBERNETES_SERVICE_HOST": "api", "JOB_NAME": "train"}, ("kubernetes", "train")),
    ],
)
def test_the_scheduler_is_known_by_its_variables(environment, expected):
    assert scheduler_job(environment) == expected
