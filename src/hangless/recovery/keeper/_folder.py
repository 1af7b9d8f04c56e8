"""Snapshots on disk: their files, and how one is found, completed and removed.

Each snapshot has a folder of its own, with one safetensors file for each rank. It counts only once it has its
manifest, which is renamed into place last. Hosts write without talking to each other, since any of them may
be lost or about to be killed. Each leaves a *receipt* for a rank's file, and whoever then finds all receipts
writes the manifest.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from hangless.record._layout import UnreadableError
from hangless.record._versions import check_version
from hangless.recovery._messages import Start, UnusableSnapshotError
from hangless.recovery.keeper._slots import SnapshotId

VERSION = 1
_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-([0-9]+)-([0-9a-f]+)-([0-9a-f]+)")


class _Envelope(Struct, frozen=True):
    """The fields that every version of the manifest has."""

    format: Literal["hangless-snapshot"]
    version: int


class _File(Struct, frozen=True):
    """One rank's file. By itself it is the receipt."""

    size: int
    crc32: int


class _Manifest(_Envelope, frozen=True):
    step: int
    world_size: int
    files: tuple[_File, ...]
    """By rank."""


class Saved(NamedTuple):
    """A whole snapshot on disk."""

    snapshot: SnapshotId
    path: Path
    files: tuple[_File, ...]

    def start_of(self, rank: int) -> Start:
        file = self.files[rank]
        return Start(self.snapshot.step, file.size, path=bytes(_part(self.path, rank)), crc32=file.crc32)


def _part(path: Path, rank: int) -> Path:
    return path / f"rank-{rank}.safetensors"


def _receipt(path: Path, rank: int) -> Path:
    return path / f"rank-{rank}.receipt"


def _sync(folder: Path) -> None:
    """Makes the names in a folder survive a power cut. Some network file systems refuse, and need no help."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        fd = os.open(folder, os.O_DIRECTORY)
        cleanup.callback(os.close, fd)
        os.fsync(fd)


def _write_atomically(path: Path, chunks: Iterable[bytes]) -> _File:
    fd, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    size = crc32 = 0
    try:
        with open(fd, "wb") as file:
            for chunk in chunks:
                size += file.write(chunk)
                crc32 = zlib.crc32(chunk, crc32)
            file.flush()
            os.fsync(fd)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
    _sync(path.parent)
    return _File(size, crc32)


class SnapshotFolder:
    """The folder that the option `snapshot_dir` names. Its methods raise OSError if the disk fails."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path_of(self, snapshot: SnapshotId) -> Path:
        return self.root / f"step-{snapshot.step}-{snapshot.lineage}-{snapshot.attempt}"

    def _listed(self) -> Iterator[tuple[SnapshotId, Path]]:
        """All snapshots, whole or not."""
        for path in self.root.iterdir():
            if name := _NAME.fullmatch(path.name):
                yield SnapshotId(int(name[1]), False, name[2], name[3]), path

    def _whole(self) -> dict[SnapshotId, Path]:
        return {snapshot: path for snapshot, path in self._listed() if (path / _MANIFEST).exists()}

    def prepare(self) -> None:
        """Makes the folder, and checks that it can be written to."""
        self.root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.root).close()

    def unfinished(self) -> list[Path]:
        return sorted(path for _, path in self._listed() if not (path / _MANIFEST).exists())

    def newest(self, world_size: int) -> Saved | None:
        """The snapshot to go on from. Raises UnusableSnapshotError if that one is not fit for this job."""
        if (self.root / _MANIFEST).exists() and _NAME.fullmatch(self.root.name):
            raise UnusableSnapshotError(f"{self.root} is one snapshot. Give the folder that holds it.")
        whole = self._whole()
        if not whole:
            return None
        if len({snapshot.lineage for snapshot in whole}) > 1:
            raise UnusableSnapshotError(
                f"{self.root} holds snapshots of more than one training: "
                f"{', '.join(sorted(path.name for path in whole.values()))}. Move all but one away."
            )
        snapshot = max(whole)
        path = whole[snapshot]
        try:
            manifest = _read_manifest(path, snapshot.step)
        except UnreadableError as error:
            raise UnusableSnapshotError(refusal(path, f"it is {error}")) from None
        if manifest.world_size != world_size:
            why = f"it belongs to a world size of {manifest.world_size}, and this job's is {world_size}"
            raise UnusableSnapshotError(refusal(path, why))
        return Saved(snapshot, path, manifest.files)

    def has(self, snapshot: SnapshotId) -> bool:
        """Whether this snapshot is whole on disk, or one of the same training that is at least as new."""
        return any(each.lineage == snapshot.lineage and each.step >= snapshot.step for each in self._whole())

    def has_part(self, snapshot: SnapshotId, rank: int) -> bool:
        return _receipt(self.path_of(snapshot), rank).exists()

    def write_part(self, snapshot: SnapshotId, rank: int, chunks: Iterable[bytes]) -> None:
        """Two hosts may write the same part at once, since they write the same bytes."""
        path = self.path_of(snapshot)
        path.mkdir(exist_ok=True)
        file = _write_atomically(_part(path, rank), chunks)
        _write_atomically(_receipt(path, rank), [msgspec.json.encode(file)])

    def complete(self, snapshot: SnapshotId, world_size: int) -> bool:
        """If all parts are there, writes the manifest, removes what is older, and returns True."""
        path = self.path_of(snapshot)
        receipts = [_receipt(path, rank) for rank in range(world_size)]
        if not set(path.iterdir()).issuperset(receipts):
            return False
        files = tuple(msgspec.json.decode(receipt.read_bytes(), type=_File) for receipt in receipts)
        manifest = _Manifest("hangless-snapshot", VERSION, snapshot.step, world_size, files)
        _write_atomically(path / _MANIFEST, [msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"])
        _sync(self.root)
        for receipt in receipts:
            receipt.unlink(missing_ok=True)
        for older, older_path in list(self._listed()):
            if older.lineage == snapshot.lineage and older.step < snapshot.step:
                (older_path / _MANIFEST).unlink(missing_ok=True)  # First, so that the rest never looks whole.
                shutil.rmtree(older_path, ignore_errors=True)
        return True


def _read_manifest(path: Path, step: int) -> _Manifest:
    data = (path / _MANIFEST).read_bytes()
    try:
        text = data.decode("utf-8-sig")
        check_version("snapshot", msgspec.json.decode(text, type=_Envelope).version, VERSION)
        manifest = msgspec.json.decode(text, type=_Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableError(f"damaged: {_MANIFEST} cannot be read ({error})") from None
    if manifest.step != step or manifest.world_size != len(manifest.files):
        raise UnreadableError(f"damaged: {_MANIFEST} does not agree with itself, or with the folder's name")
    return manifest


def refusal(path: Path, why: str) -> str:
    """The text of the error for a snapshot on disk that cannot be used."""
    return (
        f"cannot go on from the snapshot {path}: {why}. "
        "It is left as it is. To begin at step 0, move it away or choose another snapshot_dir."
    )
