"""The output of `hangless status --pid`. JSON fields may be added, but none may go or change its meaning."""

from __future__ import annotations

from msgspec import Struct

from hangless.cli._terminal import print_text, print_verdict
from hangless.cli.status._report import StackBranch, stack_branches
from hangless.cli.status._text import print_stacks
from hangless.cli.status.outside._finding import Finding, Kind
from hangless.cli.status.outside._numbering import LOCAL_RANK, START_ORDER, LocalJob
from hangless.cli.status.outside._sampling import RankReading, State
from hangless.cli.status.outside._stacks import users_line
from hangless.cli.views._stack_tree import merge_stacks
from hangless.diagnosis import _text as text
from hangless.importers._result import Certainty
from hangless.record._snapshot import JobSnapshot, RankSnapshot, Stacks

_MAX_ROWS = 8
_NUMBERING_NOTES = {
    START_ORDER: "No variable gives these processes a rank. They are numbered in the order of their start, "
    "which need not be that of their ranks.",
    LOCAL_RANK: "The numbers are from LOCAL_RANK, and need not be global ranks.",
}


class OutsideRank(Struct):
    """One rank on this host. `rank` is its `number` again, but only if that is its global rank."""

    number: int
    rank: int | None
    pid: int | None
    state: State
    call: str | None
    file: str | None
    line: int | None
    function: str | None


class OutsideStatus(Struct, kw_only=True):
    """The output for one job. `apart` and the ranks in `stacks` are values of `OutsideRank.number`."""

    pid: int
    world_size: int | None
    numbered_by: str
    finding: Kind
    apart: tuple[int, ...]
    certainty: Certainty
    message: str
    missing_ranks: list[int]
    missing_evidence: list[str]
    seconds: float
    ranks: list[OutsideRank]
    stacks: list[StackBranch]


def build_status(
    pid: int,
    job: LocalJob,
    ranks: list[RankReading],
    finding: Finding,
    stacks: dict[int, Stacks],
    seconds: float,
) -> OutsideStatus:
    """`stacks` are the ones to show, by number, and `seconds` is how long the ranks were read."""
    gaps = _missing_evidence(job, ranks)
    headline = f"{finding.certainty}: {finding.headline}" if finding.apart else finding.headline
    certainty = f"Certainty: {finding.certainty}. {finding.doubt}".rstrip()
    if gaps:
        certainty += " Missing evidence:"
    note = _NUMBERING_NOTES.get(job.numbered_by)
    message = text.compose(
        headline,
        _rows(job, ranks, finding),
        [note] if note else [],
        [certainty, *(f"- {gap}" for gap in gaps)],
    )
    snapshots = tuple(RankSnapshot(number, stacks=own) for number, own in stacks.items())
    return OutsideStatus(
        pid=pid,
        world_size=job.world_size,
        numbered_by=job.numbered_by,
        finding=finding.kind,
        apart=finding.apart,
        certainty=finding.certainty,
        message=message,
        missing_ranks=job.unseen,
        missing_evidence=gaps,
        seconds=round(seconds, 2),
        ranks=[_outside_rank(job, rank) for rank in ranks],
        stacks=stack_branches(merge_stacks(JobSnapshot(len(ranks), 0.0, snapshots), finding.apart)),
    )


def _outside_rank(job: LocalJob, rank: RankReading) -> OutsideRank:
    frame = users_line(rank.stack)
    line = (frame.file, frame.line, frame.function) if frame else (None, None, None)
    global_rank = rank.number if job.has_global_ranks else None
    return OutsideRank(rank.number, global_rank, rank.pid, rank.state, rank.call, *line)


def _missing_evidence(job: LocalJob, ranks: list[RankReading]) -> list[str]:
    gaps = []
    if job.world_size is None:
        gaps.append(
            "The job's size is not known, so it may have ranks that have ended or are on other hosts."
        )
    elif not job.is_whole:
        others = text.ranks(job.unseen) if job.unseen else "the others"
        gaps.append(
            f"Only {len(ranks)} of {job.world_size} ranks were found here. "
            f"Run this command on the job's other hosts for {others}."
        )
    if unread := [rank.number for rank in ranks if rank.state is State.UNREAD]:
        gaps.append(f"py-spy could not read {job.name(unread)}.")
    return gaps


def _rows(job: LocalJob, ranks: list[RankReading], finding: Finding) -> list[str]:
    """A line for each set of ranks that are alike. Those that stand apart come first."""
    ordered = sorted(ranks, key=lambda rank: rank.number not in finding.apart)
    folded = list(text.fold((rank.number, _describe(rank)) for rank in ordered).items())
    pids = {rank.number: rank.pid for rank in ranks}
    rows = []
    for description, numbers in folded[:_MAX_ROWS]:
        pid = pids[numbers[0]] if len(numbers) == 1 else None
        rows.append(f"{job.name(numbers)}{f' (pid {pid})' if pid else ''}: {description}")
    if rest := [number for _, numbers in folded[_MAX_ROWS:] for number in numbers]:
        rows.append(f"... and {job.name(rest)}")
    return rows


def _describe(rank: RankReading) -> str:
    """As in "waiting in barrier at train.py:12 in step"."""
    words = [str(rank.state)]
    if rank.call:
        words.append(f"in {text.clean(rank.call, 60)}")
    if rank.failure:
        words.append(f"({rank.failure})")
    if rank.stack:
        words.append("and last seen at" if rank.state is State.MOVING else "at")
        words.append(text.line(users_line(rank.stack)))
    return " ".join(words)


def print_status(status: OutsideStatus, job: LocalJob) -> None:
    here = text.plural(len(status.ranks), "rank")
    if status.world_size and not job.is_whole:
        here = f"{len(status.ranks)} of {status.world_size} ranks"
    print_text(f"Job of process {status.pid}, {here}, read for {text.seconds(status.seconds)}\n", "bold")
    if status.apart:
        print_verdict(status.message)
    else:
        print_text(status.message)
    print_stacks(status.stacks, job.name)
