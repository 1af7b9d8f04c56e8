"""Every released format opens whole. A sample is never regenerated: a new version gets a new folder."""

import gzip
import json
from pathlib import Path

import msgspec
import pytest

from hangless.diagnosis._post_mortem import post_mortem
from hangless.record import _layout as layout
from hangless.record import _report
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._snapshot import JobSnapshot

SAMPLES = Path(__file__).parent / "samples"
VERSIONS = sorted(SAMPLES.iterdir())


def snapshot_of(data, tmp_path):
    (tmp_path / "ledger").write_bytes(data)
    ledger = open_ledger(tmp_path / "ledger")
    try:
        return ledger.snapshot(1000)
    finally:
        ledger.close()


def ledger_bytes(folder, rank):
    return bytearray(gzip.decompress((folder / f"rank-{rank}.ledger.gz").read_bytes()))


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_the_current_versions_have_a_sample():
    assert SAMPLES / f"v{max(layout.VERSION, _report.VERSION)}" in VERSIONS


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_ledgers(folder, tmp_path):
    ranks = tuple(snapshot_of(ledger_bytes(folder, rank), tmp_path) for rank in range(3))
    assert as_json(ranks) == json.loads((folder / "snapshots.json").read_text())
    verdict = post_mortem(JobSnapshot(3, max(rank.heartbeat_at for rank in ranks), ranks))
    assert (verdict.cause, verdict.culprits) == ("mismatch", (2,))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_reports(folder):
    assert as_json(_report.read_report(folder / "report.json")) == json.loads(
        (folder / "report.json").read_text()
    )


@pytest.mark.parametrize("offset", [8, 56, layout.STATE_OFFSET])
def test_a_half_written_record_is_skipped(tmp_path, offset):
    data = ledger_bytes(VERSIONS[0], 1)
    whole = snapshot_of(data, tmp_path).operations
    data[layout.HEADER_BYTES + layout.RECORD_BYTES + offset] = 0
    assert snapshot_of(data, tmp_path).operations == (whole[0], *whole[2:])


def test_a_half_written_note_is_skipped(tmp_path):
    data = ledger_bytes(VERSIONS[0], 0)
    whole = snapshot_of(data, tmp_path)
    data[int.from_bytes(data[layout.NOTES : layout.NOTES + 8], "little") - 1] ^= 1
    assert whole.left
    assert snapshot_of(data, tmp_path) == msgspec.structs.replace(whole, left=None)


def test_a_later_version_is_refused_by_name(tmp_path):
    data = ledger_bytes(VERSIONS[0], 0)
    data[8] = 99
    with pytest.raises(UnreadableError, match="version 99"):
        snapshot_of(data, tmp_path)
    with pytest.raises(UnreadableError, match="version 99"):
        _report.decode_report(b'{"format": "hangless-report", "version": 99}')
