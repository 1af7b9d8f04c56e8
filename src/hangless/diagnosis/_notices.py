"""The notices that the monitor logs about ranks: how far they have come, and whether it will end them.

A notice has one of three reasons: the rank's own failure, another rank's, or a silent watchdog.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._finding import Finding
from hangless.record._snapshot import POINT_TO_POINT, JobSnapshot, Kind, RankSnapshot, State
from hangless.record._verdict import Cause, Verdict, headline

_SETTING = "heartbeat_timeout (HANGLESS_HEARTBEAT_TIMEOUT)"
_MAX_LINES_PER_REASON = 4


def failure_notices(job: JobSnapshot, finding: Finding, heartbeat_timeouts: Mapping[int, float]) -> list[str]:
    """The notices for a failure: one line for each set of live ranks that are in the same position.

    A rank missing from `heartbeat_timeouts` is never ended.
    """
    # A host that is out of reach signals nobody; the ranks that wait for it do.
    culprits = () if finding.verdict.cause is Cause.UNREACHABLE else finding.verdict.culprits
    failed = set(culprits or finding.waiting)
    groups = {view.key: view for rank in job.ranks for view in rank.groups if view.key in finding.groups}
    members = {rank for view in groups.values() for rank in view.members}
    live = sorted(
        (rank for rank in job.ranks if not (rank.death or rank.left or rank.silence)),
        key=lambda rank: rank.rank,
    )
    if not failed:
        failed = {min(members, default=0)}
    elsewhere = f"the failure on {text.ranks(failed)}"

    notices = []
    for reason, ranks in (
        (f"the failure is here ({finding.verdict.cause})", [r for r in live if r.rank in failed]),
        (f"affected by {elsewhere}", [r for r in live if r.rank in members and r.rank not in failed]),
    ):
        rows = (
            (r.rank, (_progress(r), _termination_note(heartbeat_timeouts.get(r.rank, math.inf))))
            for r in ranks
        )
        alike = list(text.fold(rows).items())
        for (progress, termination), who in alike[:_MAX_LINES_PER_REASON]:
            notices.append(f"{text.ranks(who)}: {reason}. {progress} {termination}")
        if rest := [rank for _, who in alike[_MAX_LINES_PER_REASON:] for rank in who]:
            termination = _termination_note(min(heartbeat_timeouts.get(rank, math.inf) for rank in rest))
            notices.append(f"{text.ranks(rest)}: {reason}. Their operations are in the report. {termination}")
    return notices


def silence_notice(
    rank: RankSnapshot, silent_for: float, heartbeat_timeout: float, verdict: Verdict | None
) -> str:
    """The notice for a rank whose watchdog has no heartbeat. `verdict` is one that it cannot receive."""
    threads = rank.stacks.threads if rank.stacks else ()
    holder = next((thread for thread in threads if thread.holds_gil and thread.frames), None)
    if rank.stopped:
        state = "The process is stopped, by a signal or a debugger."
    elif rank.gil_held and holder:
        state = f"The GIL is held by thread {text.clean(holder.name, 48)}, at {evidence.innermost(holder)}."
    elif rank.gil_held:
        main = (
            f"; the main thread is at {evidence.innermost(threads[0])}"
            if threads and threads[0].frames
            else ""
        )
        state = f"The GIL is held, by which thread is not known{main}."
    else:
        state = "The process is not stopped, and the GIL is not held."
    limit = f"{_SETTING}, now {text.seconds(heartbeat_timeout)}"
    if verdict:
        termination = [
            f"The process is being ended, because it cannot receive this verdict: {headline(verdict)}",
            f"To give it longer, raise {limit}; inf never ends it.",
        ]
    else:
        termination = [
            "The process will not be ended unless a verdict comes that it cannot receive.",
            f"To change when this happens, set {limit}; inf turns it off.",
        ]
    return text.compose(
        f"{text.ranks([rank.rank])}: its watchdog has been silent for {text.seconds(silent_for)}",
        [state, _progress(rank)],
        evidence.stacks(rank),
        termination,
    )


def recovery_notice(finding: Finding, stalled_for: float, repeat_after: float) -> str:
    """The notice that a wait which was warned about has ended, and when the same one is logged again."""
    return (
        f"recovered: the wait{_whose(finding)} ended after {text.seconds(stalled_for)}. "
        f"The same wait is logged again only if it lasts {text.seconds(repeat_after)}. "
        "If such pauses are normal, wrap them in hangless.grace()."
    )


def repeat_notice(finding: Finding, stalled_for: float) -> str:
    """The short warning about a wait that was described in full before, and now lasts much longer."""
    return (
        f"{headline(finding.verdict)}, as before, but now for {text.seconds(stalled_for)}. "
        "To see what the ranks are doing, run hangless status."
    )


def _whose(finding: Finding) -> str:
    if finding.verdict.culprits:
        return f" for {text.ranks(finding.verdict.culprits)}"
    return f" of {text.ranks(finding.waiting)}" if finding.waiting else ""


def _termination_note(heartbeat_timeout: float) -> str:
    """Sentences on whether the monitor will end the process, and when."""
    if math.isinf(heartbeat_timeout):
        return f"The process will not be ended. To change that, set {_SETTING}."
    return (
        f"The process will be ended only if its watchdog stays silent for {text.seconds(heartbeat_timeout)} "
        f"and so cannot receive the verdict. To change that, set {_SETTING}."
    )


def _progress(rank: RankSnapshot) -> str:
    """A sentence on the rank's last enqueued and completed operation, in the group that it used last."""
    last = rank.operations[-1] if rank.operations else None
    view = next((view for view in reversed(rank.groups) if last is None or view.key == last.group), None)
    operation = "CUDA operation" if last and last.on_stream else "operation"
    if view is None:
        return "Last enqueued operation: none; last completed: none."
    enqueued, completed = (str(seq) if seq >= 0 else "none" for seq in (view.issued, view.completed))
    if last and last.kind in POINT_TO_POINT:
        enqueued = text.action(last)
        done = [call for call in rank.operations if call.group == view.key and call.state is State.DONE]
        if done and done[-1].kind in POINT_TO_POINT:
            completed = text.action(done[-1])
    elif last and last.kind is not Kind.CREATE:
        enqueued += f" ({last.kind})"
    return f"Last enqueued {operation} in {text.group(view)}: {enqueued}; last completed: {completed}."
