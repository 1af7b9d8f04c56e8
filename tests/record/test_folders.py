"""Where jobs keep their files, and which of those are removed."""

import fcntl
import os
import time

import pytest

from hangless.record import _folders as folders


def ended_job(root, number, age):
    folder = root / f"20260101-000000-{number:08x}"
    folder.mkdir()
    (folder / "rank-0.ledger").touch()
    os.utime(folder, (time.time() - age,) * 2)
    return folder


def test_pruning_keeps_the_newest_the_running_and_whatever_is_not_ours(tmp_path):
    recent = [ended_job(tmp_path, number, number) for number in range(folders.MAX_KEPT_JOBS + 3)]
    running = ended_job(tmp_path, 100, 10**7)
    annotated = recent[-1]
    (annotated / "notes.txt").touch()
    os.utime(annotated, (time.time() - 1000,) * 2)
    (tmp_path / "checkpoints").mkdir()
    with open(running / "rank-0.ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_SH)
        folders.prune(tmp_path)
    assert set(tmp_path.iterdir()) == {
        *recent[: folders.MAX_KEPT_JOBS],
        running,
        annotated,
        tmp_path / "checkpoints",
    }
    assert os.listdir(annotated) == ["notes.txt"]


def test_pruning_removes_old_jobs_however_few(tmp_path):
    young = ended_job(tmp_path, 1, folders.MAX_KEPT_SECONDS - 60)
    ended_job(tmp_path, 2, folders.MAX_KEPT_SECONDS + 60)
    folders.prune(tmp_path)
    assert list(tmp_path.iterdir()) == [young]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/srv/my data/jobs", True),
        ("/srv/my data/scratch/jobs", False),
        ("/srv/my database", False),
        ("/bucket/a", True),
    ],
)
def test_network_file_systems_are_recognised(tmp_path, path, expected):
    mounts = tmp_path / "mounts"
    mounts.write_text(
        "/dev/vda / ext4 rw 0 0\nfiler:/x /srv/my\\040data nfs4 rw 0 0\n"
        "/dev/vdb /srv/my\\040data/scratch xfs rw 0 0\ns3fs /bucket fuse.s3fs rw 0 0\n"
    )
    assert folders.is_on_network(type(tmp_path)(path), mounts) is expected


def test_live_ledgers_stay_local_when_the_folder_is_on_a_network(tmp_path, monkeypatch):
    from hangless.rank._storage import open_storage
    from hangless.record._notes import Identity

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(folders, "is_on_network", lambda path: "nfs" in path.parts)
    job = folders.new_job_name()
    storage = open_storage(str(tmp_path / "nfs"), Identity(job, 0, 1, "host", 1, 1, 10, 480.0))
    storage.ledger.close(0)
    assert storage[1:] == (tmp_path / f"hangless-{os.getuid()}" / job, tmp_path / "nfs" / job, None)
    assert (storage.ledger_folder / "rank-0.ledger").stat().st_mode & 0o777 == 0o600


def test_a_link_in_place_of_the_private_folder_is_refused(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    root = tmp_path / f"hangless-{os.getuid()}"
    root.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError):
        folders.create_ledger_file(root / folders.new_job_name(), 0)
