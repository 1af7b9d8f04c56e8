"""The rule for ranks that create the same group with different members.

Torch names a group by counting the calls of `new_group`, so one number must mean one list on all ranks.
Lists with no member in common conflict too. Gloo and NCCL find a group's ranks by its number, so there such
groups hang, or get each other's ranks.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from hangless.diagnosis import _text as text
from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._job_index import LATE_RANK_TIMEOUT, JobIndex, minority
from hangless.diagnosis.model._needs import Wait
from hangless.record._snapshot import Membership
from hangless.record._verdict import Cause, Verdict

_MIN_WATCHED_STALL = 1.0
"""A watched group whose call has waited this long is stuck, and not only slow to connect."""


def find_conflicts(job: JobIndex, findings: Findings) -> None:
    """Fails the groups that share their number with a group of other members."""
    uses = Counter(view.name for view in job.groups.values())
    disputed = {name for name, count in uses.items() if count > 1 and name.isdecimal()}
    if not disputed:
        return
    declared: dict[tuple[int, str], dict[int, Membership]] = defaultdict(dict)  # By number, then rank.
    for rank in job.ranks.values():
        for view in rank.groups:
            if view.name in disputed:
                declared[view.numbering, view.name][rank.rank] = view
    for views in declared.values():
        sides = text.fold((rank, view.key) for rank, view in views.items())
        conflicting = _conflicting(job, views, sides)
        keys = [key for key in conflicting if key not in findings.closed and job.members_without_verdict(key)]
        if not keys:
            continue
        waits = findings.waits_in(part for key in keys for part in job.parts(key))
        if _may_be_harmless(job, keys, waits):
            if waits and not job.ended:  # Or a deadlock would be proved first, which hides the cause.
                findings.hold(keys)
            continue
        # A rank that comes late with yet another list is told what the others were.
        earlier = (findings.closed.get(key) for key in conflicting)
        verdict = next((v for v in earlier if v and v.cause is Cause.MISMATCH), None)
        if verdict or _has_all_votes(job, views, conflicting):
            findings.fail(verdict or _verdict(job, views, sides), keys, findings.waits_in(keys))
        else:
            findings.hold(keys)


def _may_be_harmless(job: JobIndex, keys: list[str], waits: list[Wait]) -> bool:
    """Whether these groups are watched, and nobody is stuck in them. Torch may get by with such groups."""
    is_stuck = any(wait.broken or wait.waited >= _MIN_WATCHED_STALL for wait in waits)
    return all(job.groups[key].watched for key in keys) and not is_stuck


def _conflicting(job: JobIndex, views: dict[int, Membership], sides: dict[str, list[int]]) -> list[str]:
    """The keys of the groups, among those of one name, whose lists of members conflict.

    A list counts only if one of its own members declared it. `new_group([rank])` on each rank is legal.
    """
    real = [key for key in sides if job.views[key]]
    shared = [key for key in real if len(job.groups[key].members) > 1]
    by_number = [key for key in shared if not job.groups[key].by_split]
    found = set(by_number) if len({job.groups[key].members for key in by_number}) > 1 else set()
    for key in shared:
        members = job.groups[key].members
        others = {views[rank].key for rank in members if rank in views}
        if others := {other for other in others if job.groups[other].members != members}:
            found |= {key, *others}
    return [key for key in real if key in found]


def _has_all_votes(job: JobIndex, views: dict[int, Membership], keys: list[str]) -> bool:
    """Whether all ranks have declared the group, or have had their time to."""
    if all(r in views or job.rank(r).left or job.rank(r).death for r in range(job.world_size)):
        return True
    creations = [job.calls[key][0].values() for key in keys if job.calls[key].get(0)]
    if any(call.overdue for calls in creations for call in calls):
        return True
    began = sorted(min(call.issued_at for call in calls) for calls in creations)
    if not began:
        return True
    # The conflict began with the second list, if that has a creation on record.
    since = began[1] if len(began) > 1 else began[0]
    return job.now >= since + LATE_RANK_TIMEOUT


def _verdict(job: JobIndex, views: dict[int, Membership], sides: dict[str, list[int]]) -> Verdict:
    """The verdict that shows each side's list, and blames the minority if one list is the odd one."""
    ordered = sorted(sides.values(), key=len, reverse=True)
    has_own_lists = _each_has_its_own_list(views, ordered)
    culprits = () if has_own_lists else minority(ordered, sum(rank not in views for rank in job.silences))
    rows: list[tuple[int, tuple[str, ...]]] = []
    for side in ordered:
        members = f"new_group of {text.ranks(views[side[0]].members)}"
        rows += [(rank, (members, text.line(views[rank].site))) for rank in side]
    advice = ["Every rank must call new_group for every group, member or not, in the same order."]
    if has_own_lists:
        advice.append("To let each rank create only its own subgroup, pass use_local_synchronization=True.")
    message = text.compose(
        f"{text.ranks(culprits) if culprits else 'ranks'} created {text.group(views[ordered[0][0]])} "
        "with different members",
        text.table(rows),
        advice,
    )
    return Verdict(Cause.MISMATCH, culprits, message)


def _each_has_its_own_list(views: dict[int, Membership], sides: list[list[int]]) -> bool:
    """Whether each rank has created only a subgroup that it is in, and no two of those overlap.

    All ranks have then made the same mistake, whatever the sizes of their subgroups.
    """
    lists = [set(views[side[0]].members) for side in sides]
    are_apart = sum(map(len, lists)) == len(set().union(*lists))
    return are_apart and all(members.issuperset(side) for members, side in zip(lists, sides, strict=True))
