"""The verdict on a job that used hangless, from its report or else from its ledgers."""

from __future__ import annotations

from hangless.cli.explain._result import Explanation
from hangless.cli.explain._search import JobFiles, SearchResult
from hangless.diagnosis import _text as text
from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action
from hangless.diagnosis._post_mortem import post_mortem, quiet_for
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.diagnosis.rules._stalls import MIN_WAIT_AT_END
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict


def explain_own_job(files: JobFiles, found: SearchResult) -> tuple[Explanation, JobSnapshot]:
    """Return the explanation of a job that used hangless, and the snapshot that it rests on."""
    unused = (source.name for source in found.sources if source.explicit)
    warnings = [
        *found.problems,
        *(f"{name}: not used, as hangless's own files were found" for name in unused),
    ]
    running = any(ledger.in_use for ledger in files.ledgers.values())
    verdict: Verdict | None
    if files.reports:
        # A report grows with each verdict, so of several copies, that with the most is the latest.
        path, report = max(files.reports.items(), key=lambda pair: len(pair[1].later_verdicts))
        used = [path]
        job = report.snapshot
        later = report.later_verdicts
        verdict = report.verdict
        message = report.verdict.message
    else:
        used = list(files.ledgers)
        job = join_ledgers(files)
        later = ()
        verdict, message = _diagnose_ledgers(job, running)
        warnings += [
            f"{path}: cut off, so the last things that rank {ledger.rank.rank} noted are missing"
            for path, ledger in files.ledgers.items()
            if ledger.cut_off
        ]
    missing = sorted(set(range(job.world_size)) - {rank.rank for rank in job.ranks})
    if missing and not files.reports and not job.spans_hosts:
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
        files=used,
        world_size=job.world_size,
        missing_ranks=missing,
        running=running,
        other_jobs=found.other_jobs,
        warnings=warnings,
    )
    return explanation, job


def join_ledgers(files: JobFiles) -> JobSnapshot:
    """Put the ranks' ledgers together as a snapshot of the job, taken at the last heartbeat in them."""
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


def _describe_end(job: JobSnapshot) -> str:
    """The text for an ended job without a verdict. It is called healthy only if it finished or was moving."""
    has_finished = all(rank.left and not rank.left.failure and not rank.signal for rank in job.ranks)
    quiet = quiet_for(job)
    if has_finished or quiet < MIN_WAIT_AT_END:
        return "no fault: the job was healthy until it finished or was stopped as a whole"
    return text.compose(
        f"no fault seen, but no rank had made a call for {text.seconds(quiet)} when the job ended",
        [
            "No rank was waiting for another. The ranks may have been busy, or stuck outside their calls.",
            "To see where they are next time, use hangless status, or set HANGLESS_IDLE_TIMEOUT.",
        ],
    )


def _diagnose_ledgers(job: JobSnapshot, running: bool) -> tuple[Verdict | None, str]:
    """Return the verdict on a job that has no report, if there is one, and the text to print."""
    job = with_silent_ranks(job)
    silent = [rank.rank for rank in job.ranks if rank.silence]
    elsewhere = (
        f"no fault seen on {text.ranks(rank.rank for rank in job.ranks if not rank.silence)}; the job spans "
        f"hosts, and a fault may lie with {text.ranks(silent)}. Run hangless explain on each host"
    )
    if not running or any(group.verdict for rank in job.ranks for group in rank.groups):
        verdict = post_mortem(job)
        if verdict:
            return verdict, verdict.message
        return None, elsewhere if silent else _describe_end(job)
    # A post-mortem takes any long wait for a fault, but here the awaited rank may still come.
    # Nor is a broken connection explained by these ledgers alone: the job's monitors see more.
    findings = [
        finding
        for finding in diagnose(job)
        if not (finding.blameless or (silent and finding.verdict.cause is Cause.TRANSPORT))
    ]
    if findings and findings[0].action is Action.RAISE:
        return findings[0].verdict, findings[0].verdict.message
    headline = elsewhere if silent else "no fault so far"
    return None, "\n\n".join([headline, *(finding.verdict.message for finding in findings)])
