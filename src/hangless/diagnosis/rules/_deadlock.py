"""The rule for ranks that wait for each other in a cycle.

Ranks are read one after another, so a cycle in a snapshot may never have existed. It did if all its calls
were seen blocked after the last change on any of its ranks. It is permanent if, besides, every thread that
could make a call is blocked in it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._findings import Findings
from hangless.diagnosis._parting import parting_of_waits
from hangless.diagnosis.model._cycles import Waits, find_cycles, stuck
from hangless.diagnosis.model._grace import GraceAllowance
from hangless.diagnosis.model._job_index import LATE_RANK_TIMEOUT, JobIndex, minority
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._root_cause import RootCauses
from hangless.diagnosis.model._stream_cycles import find_call_cycles
from hangless.diagnosis.model._stream_waits import STREAM_SETTLE_DELAY
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.model._watched import is_sampled_since
from hangless.diagnosis.rules._lost_ranks import lost_sender
from hangless.diagnosis.rules._next_steps import after_deadlock
from hangless.record._snapshot import POINT_TO_POINT, RankSnapshot, Thread
from hangless.record._traces import calling_line
from hangless.record._verdict import Cause, Verdict

_WARNING_DELAY = 0.3
"""How long an unproven cycle must last to be warned about. Another thread may break it before then."""
_MAX_DOUBTS_SHOWN = 3


def find_deadlocks(
    graph: WaitGraph, root_causes: RootCauses, allowance: GraceAllowance, findings: Findings
) -> None:
    """Fails the groups of each cycle that is proven or out of time, and warns about the other cycles."""
    job = graph.job
    held = stuck(_blocked(graph, findings), every=False)
    # One warning stands for all cycles that hold up the same groups, and asks for the stacks of all.
    # So `warned` maps each such group to that warning's list of ranks to inspect, which later cycles extend.
    suspects: list[tuple[Waits, list[Wait], list[int]]] = []
    warned: dict[str, list[int]] = {}
    # Thousands of cycles may hold up the same calls. The first answers for their timeouts.
    followed: dict[str, Verdict | None] = {}
    skipped = ChainMap(findings.closed, followed)
    for cycle in _cycles_among(job, held):
        waits = [wait for own in cycle.values() for wait in own]
        steady = max(job.ranks[rank].changed_at for rank in cycle) < min(wait.blocked_at for wait in waits)
        if not steady or any(wait.call.group in findings.closed for wait in waits):
            continue
        age = min(max(wait.waited for wait in own) for own in cycle.values())
        proven = _is_proven(graph, cycle, findings)
        if age < _WARNING_DELAY and not proven:
            continue
        affected = list(dict.fromkeys(waits + graph.waits_behind(cycle, skipped)))
        followed.update((wait.call.group, None) for wait in affected)
        expired = _expiry_note(job, allowance, cycle, affected, age)
        # A rank that is still running may yet join one side, and change the minority.
        needed = {rank for need in {wait.need for wait in waits} for rank in need.ranks}
        if age < LATE_RANK_TIMEOUT and not expired and any(rank not in held for rank in needed):
            continue
        if proven or expired:
            affected = list(dict.fromkeys(waits + graph.waits_behind(cycle, findings.closed)))
            notes = (
                ["No other thread could end these waits."] if proven else [expired, *_doubts(graph, cycle)]
            )
            lost = lost_sender(job, root_causes, waits)
            verdict = lost or deadlock_verdict(graph, cycle, affected, "deadlock", notes)
            ranks_to_inspect = () if proven or lost else cycle
            findings.fail(verdict, {wait.call.group for wait in affected}, affected, ranks_to_inspect)
            continue
        keys = [need.waits[0].call.group for rank in cycle for need in graph.needing[rank]]
        inspect = next((warned[key] for key in keys if key in warned), [])
        if not inspect:
            suspects.append((cycle, affected, inspect))
        inspect += cycle
        warned.update((wait.call.group, inspect) for wait in affected)
    for cycle, affected, inspect in suspects:
        outlook = "If nothing breaks it, it raises at the timeout, or after deadlock_grace if that is set."
        verdict = deadlock_verdict(
            graph, cycle, affected, "possible deadlock", [*_doubts(graph, cycle), outlook]
        )
        findings.warn(verdict, affected, inspect)
    findings.warned.update(warned)


def _cycles_among(job: JobIndex, held: Waits) -> list[Waits]:
    """The cycles among these stuck ranks. They are followed from call to call if any is on a stream."""
    waits = [wait for own in held.values() for wait in own] if job.cuda_parts else []
    if not any(wait.call.on_stream for wait in waits):
        return find_cycles(held)
    # A little longer than a proof on streams takes, so that no doubt is logged just before one.
    settled = (
        wait
        for wait in waits
        if not wait.call.on_stream or wait.waited >= STREAM_SETTLE_DELAY + _WARNING_DELAY
    )
    return find_call_cycles(settled, through_hosts=True)


def _blocked(graph: WaitGraph, findings: Findings) -> Waits:
    """The calls that a thread is blocked on, on ranks whose records can be relied on."""
    blocked: Waits = {}
    for wait in graph.waits:
        rank = graph.job.ranks[wait.rank]
        is_whole = rank.has_ledger and not rank.unrecorded and is_sampled_since(rank, rank.changed_at)
        trusted = is_whole and not graph.job.frozen(wait.rank)
        current = wait.blocked_at > max(rank.changed_at, wait.need.since)
        if trusted and current and wait.blocking and wait.call.group not in findings.closed:
            blocked.setdefault(wait.rank, []).append(wait)
    return blocked


def _expiry_note(
    job: JobIndex, allowance: GraceAllowance, cycle: Waits, affected: list[Wait], age: float
) -> str:
    """A sentence on why the cycle gets no more time; empty if it still has some."""
    worst = max(affected, key=lambda wait: wait.call.waited - (wait.call.timeout or float("inf")))
    extra = max(allowance.of(rank, worst) for rank in cycle)
    if worst.call.timeout > 0 and worst.call.waited >= worst.call.timeout + extra:
        return f"Nothing broke the cycle within the timeout of {text.seconds(worst.call.timeout)}."
    views = (job.views[wait.call.group].get(wait.rank) for wait in affected)
    limits = [view.deadlock_grace for view in views if view and view.deadlock_grace is not None]
    if limits and age >= min(limits) + extra:
        return f"Nothing broke the cycle within the deadlock_grace of {text.seconds(min(limits))}."
    return ""


def _threads(rank: RankSnapshot) -> list[Thread] | None:
    """All of the rank's threads that could make calls; None unless they were listed during this wait."""
    stacks = rank.stacks
    if stacks is None or not stacks.complete or stacks.taken_at <= rank.changed_at:
        return None
    return list(stacks.threads)


def _is_proven(graph: WaitGraph, cycle: Waits, findings: Findings) -> bool:
    """Whether nothing can ever break the cycle.

    That takes ranks on which every thread is blocked in a call, with no timeout, and none of those calls can
    complete.
    """
    fully_blocked: Waits = {}
    for rank in cycle:
        own = graph.by_rank[rank]
        threads = _threads(graph.job.ranks[rank])
        if not threads or len(threads) != sum(wait.call.waiters for wait in own):
            continue
        if any(wait.has_own_timeout for wait in own):
            continue
        # Each of these would run the program's code again if it completed or failed.
        ways_out = [wait for wait in own if wait.call.waiters or wait.call.has_future]
        if not any(_may_finish_anyway(wait) or wait.call.group in findings.closed for wait in ways_out):
            fully_blocked[rank] = ways_out
    proof = stuck(fully_blocked, every=True)
    if not proof:
        return False
    # The proof may use more waits than the cycle did, and they too must all have held at once.
    waits = [wait for own in proof.values() for wait in own]
    last_change = max(max(graph.job.ranks[wait.rank].changed_at, wait.need.since) for wait in waits)
    return last_change < min(wait.blocked_at for wait in waits)


def _may_finish_anyway(wait: Wait) -> bool:
    """Whether this call on a stream may finish through work that is enqueued, and so needs no thread."""
    return wait.call.on_stream and (
        bool(wait.need.queued) or wait.need.is_uncertain or wait.waited < STREAM_SETTLE_DELAY
    )


def _doubts(graph: WaitGraph, cycle: Waits) -> list[str]:
    """Sentences on why the cycle is not proven."""
    doubts = text.fold((rank, _doubt(graph, rank, cycle[rank])) for rank in cycle)
    doubts.pop("", None)
    return [f"On {text.ranks(ranks)}, {doubt}." for doubt, ranks in doubts.items()][:_MAX_DOUBTS_SHOWN]


def _doubt(graph: WaitGraph, rank: int, cycle_waits: list[Wait]) -> str:
    """What could still break the cycle on this rank; empty if nothing."""
    own = graph.by_rank[rank]
    threads = _threads(graph.job.ranks[rank])
    if timed := [wait for wait in own if wait.has_own_timeout]:
        is_watched = graph.job.groups[timed[0].call.group].watched
        return "a wait has a timeout of its own" + (", or is inside torch and not seen" if is_watched else "")
    if any(wait.call.on_stream and not wait.call.waiters for wait in cycle_waits):
        return "a CUDA stream waits, and the host may still be free to make calls"
    if threads is None:
        return "the threads could not be listed"
    if len(threads) > sum(wait.call.waiters for wait in cycle_waits):
        sites = {calling_line(wait.call.site) for wait in cycle_waits if wait.call.site}
        free = [t for t in threads if not any((frame.file, frame.line) in sites for frame in t.frames)]
        # With no line to tell them apart, the main thread is the likeliest to be the one waiting.
        thread = (free or threads)[-1]
        return f"thread {text.clean(thread.name, 48)} ({evidence.innermost(thread)}) could still break it"
    if any(wait.call.has_future and wait not in cycle_waits for wait in own):
        return "the callback of a pending call could still break it"
    return ""


def deadlock_verdict(
    graph: WaitGraph,
    cycle: Waits,
    affected: list[Wait],
    title: str,
    notes: Sequence[str],
    next_step: str = "",
) -> Verdict:
    """The verdict on a cycle. It blames the minority of those that wait in different calls.

    `affected` also has the waits that the cycle holds up. `title` begins the headline, and `notes` end the
    message, followed by `next_step` or else the usual advice for such calls.
    """
    job = graph.job
    # All who wait in one group's collectives are one side; each send or receive is its own.
    sides: dict[str | int, dict[int, Wait]] = {}
    for need in dict.fromkeys(wait.need for own in cycle.values() for wait in own):
        for wait in need.waits:
            if wait.call.queued:
                continue
            if wait.call.kind in POINT_TO_POINT:
                if wait.rank in cycle and wait.may_block:
                    sides.setdefault(wait.rank, {}).setdefault(wait.rank, wait)
            elif wait.blocking or wait.call.on_stream or wait.rank not in cycle:
                sides.setdefault(wait.call.group, {}).setdefault(wait.rank, wait)
    waits = [wait for side in sorted(sides.values(), key=len, reverse=True) for wait in side.values()]
    involved = {wait.rank for wait in waits}
    silent = [len(job.silent_members(side)) if isinstance(side, str) else 0 for side in sides]
    culprits = minority([list(side) for side in sides.values()], silent) if len(cycle) > 1 else tuple(cycle)

    anyone = {wait.call.group for wait in waits if wait.need.any_one}
    if left := {rank for key in anyone for rank in job.gone(key)}:
        # The fault may as well lie with a rank that left without sending.
        culprits = ()
        notes = [text.sentence(f"{text.ranks(left)} had already left, and could have sent"), *notes]

    if len(cycle) == 1:
        what = f"{text.ranks(cycle)} waits for itself"
    elif culprits:
        verb = "wait" if len(culprits) > 1 else "waits"
        what = (
            f"{text.ranks(culprits)} {verb} in a different call than {text.ranks(involved - set(culprits))}"
        )
    else:
        what = f"{text.ranks(involved)} wait for each other"
    targets = {
        need: "any rank" if need.any_one else text.ranks(rank for rank in need.ranks if rank in cycle)
        for need in {wait.need for wait in waits}
    }
    cells = evidence.call_cells(job)
    rows = text.table((wait.rank, (f"for {targets[wait.need]}", *cells(wait.call))) for wait in waits)
    behind = evidence.waiting(job, (wait for wait in affected if wait.rank not in involved))
    message = text.compose(
        f"{title}: {what}",
        ["Who waits for whom:", *rows],
        ["Held up behind them:", *behind] if behind else [],
        parting_of_waits(waits),
        evidence.divergence(job, {wait.call.group for wait in waits}),
        [*notes, next_step or after_deadlock(waits, culprits)],
    )
    return Verdict(Cause.DEADLOCK, culprits, message)
