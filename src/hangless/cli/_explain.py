"""`hangless explain`: the verdict on one job, from its report or else from its ledgers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from hangless.cli import _terminal as terminal
from hangless.cli._in_full import describe_rank
from hangless.cli._search import Found, JobFiles, find_job
from hangless.cli._terminal import CommandError, say
from hangless.diagnosis import _text as text
from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action
from hangless.diagnosis._post_mortem import post_mortem
from hangless.diagnosis._unseen import last_contact, with_unseen_ranks
from hangless.record._folders import default_root
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict


class Explanation(Struct):
    """What `--json` prints. Fields may be added, but none may go or change its meaning."""

    cause: Cause | None
    culprits: tuple[int, ...]
    message: str
    later_verdicts: tuple[Verdict, ...]
    job: str
    source: Literal["report", "ledgers"]
    files: list[str]
    world_size: int
    missing_ranks: list[int]
    running: bool
    other_jobs: int
    warnings: list[str]


def explain(paths: Sequence[Path], *, as_json: bool) -> bool:
    """Returns whether the job was healthy."""
    explanation, job = _examine(find_job(paths or [_default_folder()]))
    for warning in explanation.warnings:
        terminal.complain(f"warning: {warning}")
    if as_json:
        terminal.say_json(explanation)
    else:
        _show(explanation, job)
    return explanation.cause is None


def _default_folder() -> Path:
    chosen = os.getenv("HANGLESS_DIR")
    folder = Path(os.path.expanduser(chosen)) if chosen else default_root()
    if not os.path.lexists(folder):
        raise CommandError(f"{folder}: no job has left anything here (one that ends cleanly leaves nothing)")
    return folder


def _examine(found: Found) -> tuple[Explanation, JobSnapshot]:
    files, warnings = found.job, list(found.problems)
    running = any(ledger.in_use for ledger in files.ledgers.values())
    verdict: Verdict | None
    if files.reports:
        path, report = max(files.reports.items(), key=lambda pair: len(pair[1].later_verdicts))
        used, job, later = [path], report.snapshot, report.later_verdicts
        verdict, message = report.verdict, report.verdict.message
    else:
        used, job, later = list(files.ledgers), _join_ledgers(files), ()
        verdict, message = _judge(job, running)
        warnings += [
            f"{path}: cut off, so the last things that rank {ledger.rank.rank} noted are missing"
            for path, ledger in files.ledgers.items()
            if ledger.cut_off
        ]
    missing = sorted(set(range(job.world_size)) - {rank.rank for rank in job.ranks})
    if missing and not files.reports and not _spans_hosts(job):
        warnings.append(
            f"no ledger of {text.ranks(missing)}. A rank without one is taken never to have started; "
            "if it did start, the verdict may be wrong"
        )
    explanation = Explanation(
        cause=verdict.cause if verdict else None,
        culprits=verdict.culprits if verdict else (),
        message=message,
        later_verdicts=later,
        job=files.name,
        source="report" if files.reports else "ledgers",
        files=[str(path) for path in used],
        world_size=job.world_size,
        missing_ranks=missing,
        running=running,
        other_jobs=found.other_jobs,
        warnings=warnings,
    )
    return explanation, job


def _join_ledgers(files: JobFiles) -> JobSnapshot:
    # Of several copies of one rank's ledger, the latest whole one counts.
    ledgers = sorted(
        files.ledgers.values(), key=lambda ledger: (not ledger.cut_off, ledger.rank.heartbeat_at)
    )
    ranks = {ledger.rank.rank: ledger.rank for ledger in ledgers}
    return JobSnapshot(
        world_size=max(ledger.world_size for ledger in ledgers),
        now=max(rank.heartbeat_at for rank in ranks.values()),
        ranks=tuple(ranks[number] for number in sorted(ranks)),
    )


def _spans_hosts(job: JobSnapshot) -> bool:
    return any(rank.spans_hosts for rank in job.ranks)


def _judge(job: JobSnapshot, running: bool) -> tuple[Verdict | None, str]:
    job = with_unseen_ranks(job)
    unseen = [rank.rank for rank in job.ranks if rank.silence]
    elsewhere = (
        f"no fault seen on {text.ranks(rank.rank for rank in job.ranks if not rank.silence)}; the job spans "
        f"hosts, and a fault may lie with {text.ranks(unseen)}. Run hangless explain on each host"
    )
    if not running or any(group.verdict for rank in job.ranks for group in rank.groups):
        verdict = post_mortem(job)
        healthy = "no fault: the job was healthy until it finished or was stopped as a whole"
        return verdict, verdict.message if verdict else elsewhere if unseen else healthy
    # A post-mortem takes any long wait for a fault, but here the awaited rank may still come.
    # Nor is a broken connection explained by these ledgers alone: the job's monitors see more.
    findings = [
        finding
        for finding in diagnose(job)
        if not (finding.blameless or (unseen and finding.verdict.cause is Cause.TRANSPORT))
    ]
    if findings and findings[0].action is Action.RAISE:
        return findings[0].verdict, findings[0].verdict.message
    headline = elsewhere if unseen else "no fault so far"
    return None, "\n\n".join([headline, *(finding.verdict.message for finding in findings)])


def _show(explanation: Explanation, job: JobSnapshot) -> None:
    if explanation.cause:
        terminal.say_verdict(explanation.message)
    else:
        say(explanation.message)
    for verdict in explanation.later_verdicts:
        say("\nLater", "bold")
        terminal.say_verdict(verdict.message, indent=2)

    source = "its report" if explanation.source == "report" else text.plural(len(job.ranks), "ledger")
    say("\nIn full", "bold")
    say(f"Job {text.clean(explanation.job)}, {text.plural(job.world_size, 'rank')}, from {source}.", indent=2)
    if explanation.running:
        say("The job is still running.", indent=2)
    if explanation.other_jobs:
        others = text.plural(explanation.other_jobs, "older job")
        say(f"Also found: {others}. To explain one, give its own folder or files.", indent=2)
    ended = explanation.source == "ledgers" and not explanation.running
    unknown = {
        r.rank: (r.host, r.silence) for r in job.ranks if r.silence and not (r.groups or r.left or r.death)
    }
    for rank in (rank for rank in job.ranks if rank.rank not in unknown):
        heading, *lines = describe_rank(rank, ended=ended)
        say(f"\n{heading}", "bold red" if rank.rank in explanation.culprits else "bold", indent=2)
        say("\n".join(lines), indent=4)
    for (host, silence), ranks in text.fold(unknown.items()).items():
        where = f" on {text.clean(host, 64)}" if host else ""
        say(f"\n{text.ranks(ranks)}{where}: out of reach, {last_contact(silence)}", "bold", indent=2)
    if explanation.missing_ranks:
        where = " on this host" * (_spans_hosts(job) and explanation.source == "ledgers")
        say(f"\n{text.ranks(explanation.missing_ranks)}: no record{where}", "bold", indent=2)
