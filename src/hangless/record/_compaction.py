"""Chooses the notes that a ledger keeps when their space is full.

What is still going on stays: open groups, open graces, and whatever a held record refers to. Of what is over,
the latest stays. A reader gets the same picture of the present from the kept notes as from all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hangless.record import _notes as notes
from hangless.record._graces import merge_older
from hangless.record._snapshot import Grace


class History(NamedTuple):
    """How many things of each kind are kept, beyond those that are needed."""

    groups: int
    """Groups that the rank has left, and as many again that it is not in."""
    sites: int
    calls: int
    """Calls with arguments or an error in a note."""
    ended_graces: int
    """Older ones are merged, and not dropped."""
    open_graces: int
    """The longest are kept. Only the longest of all extends a wait."""
    is_whole: bool
    """If not, records that are not held may lose their sites, and graces that have ended their reasons."""


HISTORIES = (
    History(groups=256, sites=1024, calls=256, ended_graces=64, open_graces=1024, is_whole=True),
    History(groups=32, sites=128, calls=32, ended_graces=32, open_graces=128, is_whole=False),
    History(groups=2, sites=8, calls=2, ended_graces=0, open_graces=16, is_whole=False),
)
"""The first is the usual one. The others are for a ledger that cannot grow."""


class Referenced(NamedTuple):
    """What the records in the ring refer to."""

    sites: Collection[int]
    calls: Collection[int]


def compacted(
    written: Sequence[notes.Note], history: History, referenced: Callable[[], Referenced]
) -> list[notes.Note]:
    """The notes to keep, in their order but for the graces. `referenced` is slow, and seldom needed."""
    graces = {note.index: note.grace for note in written if isinstance(note, notes.Graced)}
    # A note replaces an earlier one of its type about the same thing.
    latest = list({_subject(note): note for note in written if not isinstance(note, notes.Graced)}.values())
    groups = _groups_to_keep(latest, history.groups)
    sites = [note.index for note in latest if isinstance(note, notes.NewSite)]
    calls = [note.operation for note in latest if isinstance(note, notes.AboutCall)]
    kept_sites = set(sites[-history.sites :])
    kept_calls = set(calls[-history.calls :])
    if len(sites) > history.sites or len(calls) > history.calls:
        in_ring = referenced()
        kept_sites.update(in_ring.sites)
        kept_calls.update(in_ring.calls)

    def is_kept(note: notes.Note) -> bool:
        if isinstance(note, notes.AboutGroup):
            return note.group in groups
        if isinstance(note, notes.AboutCall):
            return note.operation in kept_calls
        return note.index in kept_sites if isinstance(note, notes.NewSite) else True

    return [*filter(is_kept, latest), *_graces_to_keep(graces, history)]


def _subject(note: notes.Note) -> tuple[type, int | None]:
    """The note's type, and the number of what it is about. Most types are about the whole rank."""
    if isinstance(note, notes.AboutGroup):
        return type(note), note.group
    if isinstance(note, notes.AboutCall):
        return type(note), note.operation
    return type(note), note.index if isinstance(note, notes.NewSite) else None


def _groups_to_keep(written: Sequence[notes.Note], history: int) -> set[int]:
    rank = next(note.rank for note in written if isinstance(note, notes.Identity))
    members = {note.group: note.membership.members for note in written if isinstance(note, notes.Joined)}
    of_others = [group for group in members if rank not in members[group]]
    left = [note.group for note in written if isinstance(note, notes.LeftGroup)]
    failed = [note.group for note in written if isinstance(note, notes.Failed)]
    dropped = {*of_others[:-history], *left[:-history]} - set(failed[:1])  # The first fault explains a job.
    return members.keys() - dropped


def _graces_to_keep(graces: dict[int, Grace], history: History) -> list[notes.Graced]:
    ended = {index: grace for index, grace in graces.items() if grace.ended_at is not None}
    still_open = sorted(graces.keys() - ended.keys(), key=lambda index: (-graces[index].seconds, index))
    kept = merge_older(ended, history.ended_graces)
    if not history.is_whole:
        kept = {index: replace(grace, reason="") for index, grace in kept.items()}
    kept.update((index, graces[index]) for index in still_open[: history.open_graces])
    return [notes.Graced(index, grace) for index, grace in kept.items()]
