"""Every released format opens whole.

A sample is never regenerated. A new version or note gets a new folder, from `write_sample.py`.
"""

import gzip
import json
import subprocess
import typing
import zlib
from pathlib import Path

import msgspec
import pytest

from hangless.cli.status import _jobs
from hangless.diagnosis._post_mortem import post_mortem
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record import _report
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._snapshot import JobSnapshot

SAMPLES = Path(__file__).parent / "samples"
FOLDERS = sorted(SAMPLES.iterdir())
FIRST = SAMPLES / "v1"
# The version in which each note first appeared, if that is not 1.
SINCE = {"Linked": 2, "UsesGpus": 2, "GpuFailed": 2, "CapturedUnseen": 2}
each_sample = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def opened(data, tmp_path):
    (tmp_path / "ledger").write_bytes(data)
    return open_ledger(tmp_path / "ledger")


def snapshot_of(data, tmp_path):
    ledger = opened(data, tmp_path)
    try:
        return ledger.snapshot(1000)
    finally:
        ledger.close()


def header_of(data, tmp_path):
    ledger = opened(data, tmp_path)
    try:
        return ledger.header()
    finally:
        ledger.close()


def stored(folder, name):
    plain = folder / name
    return plain.read_bytes() if plain.exists() else gzip.decompress((folder / f"{name}.gz").read_bytes())


def ledger_bytes(folder, rank):
    return bytearray(stored(folder, f"rank-{rank}.ledger"))


def stored_notes(folder, tmp_path):
    """The version of each of the folder's ledgers with each of its notes, as MessagePack."""
    for rank in range(3):
        data = ledger_bytes(folder, rank)
        header = header_of(data, tmp_path)
        offset = header.notes_start
        while offset < header.notes_end:
            length, checksum = layout.NOTE_PREFIX.unpack_from(data, offset)
            offset += layout.NOTE_PREFIX.size + length
            assert zlib.crc32(data[offset - length : offset]) == checksum
            yield header.version, data[offset - length : offset]


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def stored_json(folder, name):
    return json.loads(stored(folder, name))


@pytest.mark.parametrize("version", range(1, layout.VERSION + 1))
def test_each_note_has_a_sample_in_each_version_of_the_ledger(version, tmp_path):
    found = {
        msgspec.msgpack.decode(body)["type"]
        for folder in FOLDERS
        for its_version, body in stored_notes(folder, tmp_path)
        if its_version == version
    }
    tags = {note.__struct_config__.tag for note in typing.get_args(notes.Note)}
    assert found == {tag for tag in tags if SINCE.get(tag, 1) <= version}


def test_each_version_of_the_report_has_a_sample_and_a_migration():
    versions = {stored_json(folder, "report.json")["version"] for folder in FOLDERS}
    assert versions == set(range(1, _report.VERSION + 1))
    assert set(_report._MIGRATIONS) == set(range(1, _report.VERSION))


@each_sample
def test_no_field_of_a_note_is_lost(folder, tmp_path):
    for _, body in stored_notes(folder, tmp_path):
        note = msgspec.msgpack.decode(body, type=notes.Note)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(note)) == msgspec.msgpack.decode(body)


@each_sample
def test_ledgers(folder, tmp_path):
    ranks = tuple(snapshot_of(ledger_bytes(folder, rank), tmp_path) for rank in range(3))
    assert as_json(ranks) == stored_json(folder, "snapshots.json")
    verdict = post_mortem(JobSnapshot(3, max(rank.heartbeat_at for rank in ranks), ranks))
    first = _report.decode_report(stored(folder, "report.json")).verdict
    assert (verdict.cause, verdict.culprits) == ("mismatch", first.culprits)


@each_sample
def test_reports(folder):
    assert as_json(_report.decode_report(stored(folder, "report.json"))) == stored_json(folder, "report.json")


def test_an_older_report_goes_through_each_migration_in_turn(monkeypatch):
    def renaming(old, new):
        return lambda report: {new: report.pop(old)} | report

    today = _report.read_report(FIRST / "report.json")
    oldest = renaming("job", "first")(stored_json(FIRST, "report.json"))
    monkeypatch.setattr(_report, "VERSION", 3)
    monkeypatch.setattr(
        _report, "_MIGRATIONS", {1: renaming("first", "second"), 2: renaming("second", "job")}
    )
    assert _report.decode_report(json.dumps(oldest)) == msgspec.structs.replace(today, version=3)
    with pytest.raises(UnreadableError, match="not a whole hangless report of version 2"):
        _report.decode_report(json.dumps(oldest | {"version": 2}))


@pytest.mark.parametrize("offset", [8, 56, layout.STATE_OFFSET])
def test_a_half_written_record_is_skipped(tmp_path, offset):
    data = ledger_bytes(FIRST, 1)
    whole = snapshot_of(data, tmp_path).operations
    data[layout.HEADER_BYTES + layout.RECORD_BYTES + offset] = 0
    assert snapshot_of(data, tmp_path).operations == (whole[0], *whole[2:])


@each_sample
def test_a_half_written_note_is_skipped(folder, tmp_path):
    data = ledger_bytes(folder, 0)
    whole = snapshot_of(data, tmp_path)
    data[header_of(data, tmp_path).notes_end - 1] ^= 1
    assert whole.left
    assert snapshot_of(data, tmp_path) == msgspec.structs.replace(whole, left=None)


@pytest.mark.parametrize(
    ("version", "why"), [(99, "version 99, which needs a newer hangless"), (0, "damaged")]
)
def test_an_unknown_version_is_refused_by_name(tmp_path, version, why):
    data = ledger_bytes(FIRST, 0)
    data[8] = version
    with pytest.raises(UnreadableError, match=why):
        snapshot_of(data, tmp_path)
    with pytest.raises(UnreadableError, match=why):
        _report.decode_report(json.dumps({"format": "hangless-report", "version": version}))


def test_status_says_that_a_job_is_of_a_later_release(tmp_path, monkeypatch, capsys):
    data = ledger_bytes(FIRST, 0)
    data[8] = 99
    (tmp_path / "rank-0.ledger").write_bytes(data)
    with (
        (tmp_path / "rank-0.ledger").open() as ledger,
        subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=ledger) as rank,
    ):
        monkeypatch.setattr(_jobs, "own_processes", lambda: [rank.pid])
        assert _jobs.running_jobs() == []
    assert f"process {rank.pid} has a ledger of format version 99" in capsys.readouterr().err
