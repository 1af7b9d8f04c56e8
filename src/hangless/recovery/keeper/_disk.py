"""Decides when snapshots go from memory to disk, and writes them on a thread of its own."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from hangless.diagnosis import _text as text
from hangless.recovery.keeper._folder import SnapshotFolder
from hangless.recovery.keeper._slots import GoneError, Slots, SnapshotId
from hangless.system._background import BackgroundTask

# The time from the end of one write to the next, while the job is healthy. It is what the loss of all hosts
# at once can cost.
_SAVE_INTERVAL = 300.0


class Share(NamedTuple):
    """The ranks that one keeper serves, among those of the job."""

    ranks: Collection[int]
    world_size: int


def _await(write: BackgroundTask[None] | None) -> None:
    """Waits for an earlier write, which may well be of the newest snapshot."""
    while write and write.is_running:
        write.wait(1.0)


class DiskWriter:
    """Writes one host's part of snapshots. A failure costs one warning, and never raises."""

    def __init__(self, slots: Slots, notify: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self.folder: SnapshotFolder | None = None
        self._slots = slots
        self._notify = notify
        self._give_warning = warn
        self._saved_at = time.monotonic()
        self._task: BackgroundTask[None] | None = None
        self._unchecked: SnapshotId | None = None
        self._has_warned = False

    @property
    def is_due(self) -> bool:
        return self.folder is not None and time.monotonic() >= self._saved_at + _SAVE_INTERVAL

    @property
    def is_writing(self) -> bool:
        return self._task is not None and self._task.is_running

    def pause(self, seconds: float) -> None:
        """Sleeps, but only while a write goes on."""
        if self._task and self.is_writing:
            self._task.pause(seconds)

    def cancel(self) -> None:
        """Gives up the write that is going on. It leaves no whole snapshot, and removes none."""
        if self._task:
            self._task.close()
        self._unchecked = None

    def begin(self, snapshot: SnapshotId, share: Share) -> None:
        """Begins to write this host's ranks of a committed snapshot. The other keepers do the same."""
        if (folder := self.folder) and not self.is_writing:
            self._unchecked = snapshot

            def write(sleep: Callable[[float], None]) -> None:
                self._write(folder, snapshot, sorted(share.ranks), share.world_size, sleep)
                self._saved_at = time.monotonic()

            self._task = BackgroundTask(write)

    def check_last(self) -> None:
        """Warns if the last write left no whole snapshot. All keepers must have finished it."""
        snapshot, self._unchecked = self._unchecked, None
        if snapshot and self.folder and not self.is_writing and not self._has(self.folder, snapshot):
            self._warn(f"{self.folder.path_of(snapshot)} lacks some ranks. All hosts must share that folder.")

    def begin_last(self, share: Share) -> None:
        """Begins to write the newest snapshot, when the job ends. No slot may change any more."""
        if folder := self.folder:
            earlier = self._task

            def write(sleep: Callable[[float], None]) -> None:
                _await(earlier)
                self._write_newest(folder, share, sleep, tells_of_part=True)

            self._task = BackgroundTask(write)

    def write_last(self, share: Share, *, is_in_signal_handler: bool) -> None:
        """Like `begin_last`, but on this thread. At exit, Python may not start another."""
        if is_in_signal_handler:  # The other thread may need a lock that this one holds, such as the log's.
            self.cancel()
        else:
            _await(self._task)
        if self.folder:
            self._write_newest(self.folder, share, lambda _: None, tells_of_part=False)

    def _write_newest(
        self, folder: SnapshotFolder, share: Share, sleep: Callable[[float], None], *, tells_of_part: bool
    ) -> None:
        """Writes the newest snapshot. If other hosts may lack that one, it writes the one before it too.

        With `tells_of_part`, it says what is saved even if another keeper completes the snapshot.
        """
        self._has_warned = False  # This write matters most.
        held = self._slots.held()
        # The state at a `break` is no place for a later run to go on from: it may be inside a step.
        own = sorted(each for each, ranks in held.items() if ranks >= set(share.ranks) and not each.is_over)
        if len(share.ranks) == share.world_size:
            own = own[-1:]
        # The older comes first, since all hosts have it and time may be short.
        completed = []
        for snapshot in own:
            # The mirrored ranks come last. Their own host has written them by then, unless it is lost.
            ranks = [*sorted(share.ranks), *sorted(held[snapshot] - set(share.ranks))]
            is_completed_here = self._write(folder, snapshot, ranks, share.world_size, sleep)
            if is_completed_here or (tells_of_part and self._has(folder, snapshot)):
                completed.append(snapshot)
        if completed:
            self._notify(f"the snapshot of step {completed[-1].step} is saved in {folder.root}")
        elif own and tells_of_part and not self._has_warned:
            self._notify(
                f"{text.ranks(share.ranks)} of step {own[-1].step}: saved in {folder.root}. "
                "The snapshot is whole once the other hosts have saved theirs there."
            )

    def _write(
        self,
        folder: SnapshotFolder,
        snapshot: SnapshotId,
        ranks: list[int],
        world_size: int,
        sleep: Callable[[float], None],
    ) -> bool:
        """Writes these ranks' parts. Returns whether this call made the snapshot whole."""
        try:
            folder.prepare()
            for rank in ranks:
                if folder.has(snapshot):
                    return False
                if not folder.has_part(snapshot, rank):
                    folder.write_part(snapshot, rank, self._chunks(rank, snapshot, sleep))
            return not folder.has(snapshot) and folder.complete(snapshot, world_size)
        except GoneError:  # The job has restarted from a newer one.
            return False
        except (OSError, ValueError) as error:
            if not self._has(folder, snapshot):  # Else another host has finished first, and tidied up.
                self._warn(
                    f"the snapshot of step {snapshot.step} could not be saved in {folder.root}: {error}"
                )
            return False

    def _chunks(self, rank: int, snapshot: SnapshotId, sleep: Callable[[float], None]) -> Iterator[bytes]:
        offset = 0
        while chunk := self._slots.read(rank, snapshot, offset):
            sleep(0)  # It raises once the write is cancelled.
            offset += len(chunk)
            yield chunk

    @staticmethod
    def _has(folder: SnapshotFolder, snapshot: SnapshotId) -> bool:
        try:
            return folder.has(snapshot)
        except OSError:
            return False

    def _warn(self, warning: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._give_warning(warning)
