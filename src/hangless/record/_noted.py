"""What a reader remembers of a rank from its notes. Groups, sites and graces are known by their indexes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from hangless.record import _notes as notes
from hangless.record._graces import merge_older
from hangless.record._snapshot import (
    CUDA_PART,
    Arguments,
    Departure,
    Gpu,
    GpuFault,
    Grace,
    Link,
    Membership,
    Signal,
    Site,
)

_MAX_ENDED_GRACES = 256
"""Beyond this many, the older ones are merged. A job may have one in every step."""
_UNMERGED_GRACES = 32
_MAX_DROPPED_GROUPS = 512
"""A reader remembers this many of the groups that the rank has left and its ledger has dropped."""


class Noted:
    """The sum of the notes that have been read from one ledger."""

    def __init__(self) -> None:
        self.identity: notes.Identity | None = None
        self.sites: dict[int, Site] = {}
        self.groups: dict[int, Membership] = {}
        self.arguments: dict[int, Arguments] = {}
        self.errors: dict[int, notes.Broken] = {}
        self.spans_hosts = False
        self.has_gpus = False
        self.signal: Signal | None = None
        self.left: Departure | None = None
        self.links: tuple[Link, ...] = ()
        self.gpus: tuple[Gpu, ...] = ()
        self.gpu_faults: tuple[GpuFault, ...] = ()
        self.just_left: list[int] = []
        """The CUDA parts that the rank has left after some collective. The reader takes them out."""
        self._open_graces: dict[int, Grace] = {}
        self._ended_graces: dict[int, Grace] = {}
        self._forgotten: set[int] = set()

    def graces(self) -> tuple[Grace, ...]:
        """The open and the ended graces, in the order in which they began."""
        if len(self._ended_graces) > _MAX_ENDED_GRACES:
            self._ended_graces = merge_older(self._ended_graces, _UNMERGED_GRACES)
        graces = self._ended_graces | self._open_graces
        return tuple(graces[index] for index in sorted(graces))

    def forget_groups(self, keys: set[str]) -> None:
        """Drops these groups for good, even if the ledger repeats their notes."""
        self._forgotten.update(index for index, group in self.groups.items() if group.key in keys)
        self.groups = {index: group for index, group in self.groups.items() if group.key not in keys}

    def begin_again(self, kept: Sequence[notes.Note]) -> None:
        """Replaces what is remembered with the notes that a compaction has kept."""
        joined = {note.group for note in kept if isinstance(note, notes.Joined)}
        # A peer may yet call on a group that this rank left long ago, and must then be told who left.
        dropped = [index for index, group in self.groups.items() if index not in joined and group.left]
        remembered = joined.union(dropped[-_MAX_DROPPED_GROUPS:])
        self.groups = {index: group for index, group in self.groups.items() if index in remembered}
        self._forgotten &= joined
        for table in (self.sites, self.arguments, self.errors, self._open_graces, self._ended_graces):
            table.clear()
        self.add(kept)

    def add(self, new_notes: Iterable[notes.Note]) -> None:
        for note in new_notes:
            match note:
                case notes.Graced(index, grace) if grace.ended_at is None:
                    self._open_graces[index] = grace
                case notes.Graced(index, grace):
                    self._open_graces.pop(index, None)
                    self._ended_graces[index] = grace
                case notes.Identity():
                    self.identity = self.identity or note
                case notes.NewSite(index, site):
                    self.sites[index] = site
                case notes.Joined(group, membership) if group not in self._forgotten:
                    self.groups.setdefault(group, membership)  # A compaction repeats the note.
                    self.has_gpus |= membership.key.endswith(CUDA_PART)
                case notes.Described(operation, arguments):
                    self.arguments[operation] = arguments
                case notes.Broken(operation):
                    self.errors[operation] = note
                case notes.SpansHosts():
                    self.spans_hosts = True
                case notes.Aborted(group, abort):
                    self.amend(group, abort=abort)
                case notes.Failed(group, verdict, at, issued, completed):
                    self.amend(group, verdict=verdict, failed_at=at, issued=issued, completed=completed)
                case notes.LeftGroup(group, departure, issued, completed) if group in self.groups:
                    known = self.groups[group]
                    if issued > 0 and known.key.endswith(CUDA_PART) and not known.left:
                        self.just_left.append(group)
                    self.amend(group, left=departure, issued=issued, completed=completed)
                case notes.Shrunk(group, members):
                    self.amend(group, shrunk_to=members)
                case notes.CapturedUnseen(group):
                    self.amend(group, has_unseen_calls=True)
                case notes.LeftJob(departure):
                    self.left = departure
                case notes.Signalled(signal):
                    self.signal = signal
                case notes.Linked(links):
                    self.links = links
                case notes.UsesGpus(gpus):
                    self.gpus = gpus
                case notes.GpuFailed(faults):
                    self.gpu_faults = faults

    def amend(self, group: int, **changes: object) -> None:
        if group in self.groups:
            self.groups[group] = replace(self.groups[group], **changes)
