"""Where `hangless offenders` finds events, and what it makes of files as people save them."""

import codecs
import gzip
import json
import os
import subprocess
import sys
import tempfile
import tracemalloc

import pytest
from command_line import COMMAND, LIMIT, invoke, invoke_json
from made_up_events import as_lines, verdict

from hangless.cli.offenders._offenders import find_offenders
from hangless.record._events import Device
from hangless.record._folders import local_root
from hangless.telemetry._files import append_event

NAME = "events-node-0.jsonl"
EVENTS = [
    verdict(
        "a", summary='said {"format": "é"}', devices=(Device(0, "a", 0, "H100", "0000:3b:00.0", "6c1f"),)
    ),
    verdict("b", cause="died", points_to=None),
    verdict("c"),
]
CLEAN = as_lines(*EVENTS)
LINES = CLEAN.splitlines(keepends=True)
OBJECTS = [json.loads(line) for line in LINES]
NEWER = json.dumps(OBJECTS[0] | {"version": 99, "id": "newer", "hosts": ["newer"]}).encode() + b"\n"


def indented(**options):
    return "".join(f"{json.dumps(one, ensure_ascii=False, **options)}\n" for one in OBJECTS).encode()


def write(path, content=CLEAN):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def found(*paths, **env):
    return invoke_json("offenders", *paths, status=0, **env)


def refused(*paths, **env):
    result = invoke("offenders", *paths, "--exclude", **env)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


@pytest.fixture
def expected(tmp_path_factory):
    result = found(write(tmp_path_factory.mktemp("clean") / NAME))
    assert (result["exclude"], result["events"], result["warnings"]) == (["c", "a"], 3, [])
    return result


@pytest.fixture
def own_root(tmp_path, monkeypatch):
    """The local root, moved to where no other test's jobs write."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert local_root().parent == tmp_path
    return local_root()


SAVED = {
    "BOM": codecs.BOM_UTF8 + CLEAN,
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "UTF-16 from PowerShell": CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.decode().encode("utf-16-be"),
    "blank lines and no last line end": b"\n \n" + CLEAN.replace(b"\n", b"\n\n").rstrip(),
    "joined, each with a BOM": b"".join(codecs.BOM_UTF8 + line for line in LINES),
    "joined without line ends": CLEAN.replace(b"\n", b""),
    "gzip": gzip.compress(CLEAN),
    "joined gzip files": b"".join(map(gzip.compress, LINES)),
    "gzipped UTF-16": gzip.compress(CLEAN.decode().encode("utf-16")),
    "jq": indented(indent=2),
    "jq --tab --sort-keys": indented(indent="\t", sort_keys=True),
    "jq, with a BOM and CRLF": codecs.BOM_UTF8 + indented(indent=2).replace(b"\n", b"\r\n"),
    "jq --slurp": json.dumps(OBJECTS, indent=2).encode(),
    "jq --slurp --compact-output": json.dumps(OBJECTS, separators=(",", ":")).encode(),
    "with a field from a later release": CLEAN.replace(b'"kind"', b'"rack": 7, "kind"'),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_that_was_saved_again_gives_the_same_result(tmp_path, expected, name):
    assert found(write(tmp_path / "any name", SAVED[name])) == expected


DAMAGED = {
    "a cut-off last line": (CLEAN + LINES[0][:90], "skipped 1 line: line 4 is not a whole hangless event"),
    "a file joined to a cut-off one": (LINES[0][:90] + CLEAN, "skipped 1 line: line 1 is not"),
    "a file joined to a cut-off one from jq": (indented(indent=2)[:90] + b"\n" + CLEAN, "1 line: line 1 is"),
    "other lines": (b"\xff\xfd\n" + CLEAN + b"{}\nnull\n" + b'{"a":' * 5000, "skipped 4 lines: line 1 is"),
    "a newer version": (b"oops\n" + CLEAN + NEWER, "line 5 is a record of an event of format version 99"),
    "a cut-off gzip file": (gzip.compress(CLEAN)[:-4], "a gzip file that is cut off or damaged"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_costs_one_warning_and_no_whole_event(tmp_path, expected, name):
    content, phrase = DAMAGED[name]
    path = write(tmp_path / NAME, content)
    result = found(path)
    [warning] = result["warnings"]
    assert warning.startswith(f"{path}: ") and phrase in warning
    assert result | {"warnings": []} == expected
    listed = invoke("offenders", path, "--exclude")
    assert (listed.stdout, listed.stderr) == ("c,a\n", f"hangless: {warning}\n")


UNUSABLE = {
    "empty": (b"", "holds no events as JSON, plain or gzipped: it is empty"),
    "a log": (b"step 1\nstep 2\n", "holds no events as JSON, plain or gzipped: line 1 is not"),
    "other JSON": (b'{\n  "format": "hangless-report",\n  "version": 1\n}\n', "'hangless-report'"),
    "binary": (bytes(range(256)) * 9, "holds no events"),
    "newer": (NEWER, "needs a newer hangless"),
    "no gzip after all": (b"\x1f\x8bnonsense, and more", "a gzip file that is cut off or damaged"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_is_an_error_alone_and_a_warning_among_good_ones(tmp_path, name):
    content, phrase = UNUSABLE[name]
    path = write(tmp_path / "bad", content)
    [error] = refused(path).splitlines()
    assert error.startswith(f"hangless: {path}: ") and phrase in error
    result = found(path, write(tmp_path / "good"))
    assert (result["exclude"], result["warnings"]) == (["c", "a"], [error.removeprefix("hangless: ")])


def test_a_missing_path_is_an_error_even_among_good_ones(tmp_path):
    error = refused(write(tmp_path / NAME), tmp_path / "gone\x1b")
    assert error == f"hangless: {tmp_path}/gone\\x1b: no such file or folder\n"
    assert refused("") == 'hangless: "": no such file or folder\n'  # As from a variable that is not set.


def test_no_permission_is_named(tmp_path):
    write(tmp_path / "a" / NAME).chmod(0)
    closed = write(tmp_path / "b" / NAME).parent
    closed.chmod(0)
    (tmp_path / "20260304-021109-0123abcd").mkdir(0)  # Another user's job.
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [*as_user, *COMMAND, "offenders", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    closed.chmod(0o700)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines() == [
        f"hangless: {path}: Permission denied" for path in (closed, tmp_path / "a" / NAME)
    ]


def test_a_folder_is_searched_for_event_files_at_any_depth(tmp_path, expected):
    write(tmp_path / NAME, LINES[0])
    write(tmp_path / "node2/tmp/hangless-0/events-node2-0~18a.jsonl", LINES[1])
    write(tmp_path / "old" / f"{NAME}.2.gz", gzip.compress(LINES[2]))
    write(tmp_path / "train.jsonl", b"not events")
    write(tmp_path / "events-full-disk-0.jsonl", b"")
    os.mkfifo(tmp_path / "events-pipe-0.jsonl")
    (tmp_path / "old/loop").symlink_to(tmp_path)
    assert found(tmp_path) == expected


def test_a_file_is_read_once_however_many_paths_lead_to_it(tmp_path):
    path = write(tmp_path / NAME, CLEAN + b"oops")
    (tmp_path / "link").symlink_to(path)
    result = found(path, path, tmp_path, tmp_path / "link")
    assert (result["events"], len(result["warnings"])) == (3, 1)


def test_a_folder_without_event_files_is_no_error(tmp_path):
    write(tmp_path / "renamed.jsonl")
    result = invoke("offenders", tmp_path)
    assert (result.exit_code, result.stdout) == (0, "No host to exclude: no events were found.\n")
    assert "no file in this folder is named like events-*.jsonl*" in result.stderr


def test_many_warnings_are_abridged_but_all_are_in_the_json(tmp_path):
    for number in range(30):
        write(tmp_path / f"events-node-{number}.jsonl", CLEAN + b"oops")
    assert invoke("offenders", tmp_path).stderr.splitlines()[20:] == ["hangless: and 10 more"]
    assert len(found(tmp_path)["warnings"]) == 30


def test_by_default_both_roots_are_read(tmp_path, own_root):
    append_event(own_root, EVENTS[0])
    append_event(tmp_path / "shared", EVENTS[2])
    assert found(HANGLESS_DIR=str(tmp_path / "shared"))["exclude"] == ["c", "a"]
    assert found()["exclude"] == ["a"]
    assert found(tmp_path / "shared")["exclude"] == ["c"]


def test_before_the_first_fault_the_list_is_empty(tmp_path, own_root):
    for env in ({}, {"HANGLESS_DIR": str(tmp_path)}):
        result = invoke("offenders", "--exclude", **env)
        assert (result.exit_code, result.stdout, result.stderr) == (0, "\n", "")
    [warning] = found(HANGLESS_DIR=str(tmp_path / "new"))["warnings"]
    assert "does not exist yet" in warning


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_default_root_that_someone_else_made_is_not_believed(own_root):
    write(own_root / NAME)
    os.chown(own_root, 12345, 12345)
    result = found()
    assert result["exclude"] == []
    assert result["warnings"] == [f"{own_root}: not read, since it belongs to someone else"]


def test_standard_input_is_read_and_torch_is_not_loaded():
    command = [sys.executable, "-X", "importtime", "-m", "hangless", "offenders", "-", "--exclude"]
    result = subprocess.run(command, input=gzip.compress(CLEAN), capture_output=True, timeout=LIMIT)
    assert (result.returncode, result.stdout) == (0, b"c,a\n")
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "hangless.cli.offenders._blame" in modules and "torch" not in modules


def test_neither_a_file_nor_its_messages_are_kept_in_memory(tmp_path):
    path = write(tmp_path / NAME, as_lines(*(verdict("a", message="x" * 8000) for _ in range(1000))))
    tracemalloc.start()
    try:
        result = find_offenders([str(path)], days=None, min_faults=1, count_unexplained=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.hardware[0].faults == 1000
    assert peak < path.stat().st_size / 4
