"""The verdict on a long wait, as a failure, a warning or a post-mortem."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._parting import parting_of_waits
from hangless.diagnosis.model import _silent_hosts as silent_hosts
from hangless.diagnosis.model._cycles import Waits
from hangless.diagnosis.model._grace import GraceAllowance
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.model._watched import is_sampled_during, may_have_come
from hangless.diagnosis.rules import _deadlock as deadlock
from hangless.diagnosis.rules._network import unreachable_verdict
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation
from hangless.record._verdict import Cause, Verdict, headline

_MAX_ROOTS_SHOWN = 3
_FROZEN_NEXT_STEPS = {
    "stuck behind earlier work on the GPU": (
        "Look for a kernel that does not end, or a wait for an event that never comes."
    ),
    "stopped": "Find out what stopped it, such as a debugger, a scheduler or Ctrl-Z.",
    "holding the GIL": "Look for a call into native code that keeps the GIL and does not return.",
    "silent": "Read its own output, and check its host.",
}
"""By the words of `_frozen_state`."""
_ALL_HOSTS_ENTERED = (
    "No rank can be singled out: every host has made the call. "
    "With TORCH_NCCL_ENABLE_TIMING=1, the older NCCL backend also shows whose GPU has not reached it."
)


class Limit(Enum):
    """What makes a wait too long."""

    TIMEOUT = auto()
    WARNING = auto()
    ENDED = auto()
    """It had lasted `MIN_WAIT_AT_END` when the job ended."""


@dataclass(eq=False)
class Stall:
    """Overdue calls, and what was found at the ends of their chains of waits."""

    source: Wait
    """The most overdue call."""
    waits: list[Wait] = field(default_factory=list)
    """All calls from there to the ends of the chain, which are in the fields below."""
    roots: dict[int, Wait] = field(default_factory=dict)
    """Ranks that wait for nobody, each with a call that waits for it."""
    verdict: Verdict | None = None
    """The verdict of an earlier failure, if that is what holds up a rank in the chain."""
    all_entered: Wait | None = None
    """A call that does not move, although every rank that can be seen has entered it."""
    cycle: Waits = field(default_factory=dict)
    """The cycle that the chains lead to, if they have no end."""


def stall_verdict(graph: WaitGraph, allowance: GraceAllowance, stall: Stall, limit: Limit) -> Verdict:
    """The verdict on a stall. Its cause depends on what was found at the ends of its chains."""
    job = graph.job
    call = stall.source.call
    waited = text.seconds(call.waited)
    timeout = text.seconds(call.timeout)
    prefix = "slow wait: " if limit is Limit.WARNING else ""
    if limit is Limit.TIMEOUT:
        notes = [f"The call timed out after {waited} (timeout {timeout})."]
    elif limit is Limit.ENDED:
        notes = [f"The job ended when the call had waited {waited}; no timeout had passed."]
    else:
        extra = min(allowance.of(rank, stall.source) for rank in stall.roots or [None])
        left = text.seconds(max(0.0, call.timeout + extra - call.waited))
        notes = [f"The call has waited {waited} and has not failed. It will time out in {left}."]
    if stall.cycle and not stall.roots:
        title = "possible deadlock" if limit is Limit.WARNING else "deadlock"
        return deadlock.deadlock_verdict(graph, stall.cycle, stall.waits, title, notes)
    silent = silent_hosts.needed_by(stall.waits)
    silence = silent_hosts.longest_silence(job, silent)
    if silence and not silent_hosts.may_be_late_heartbeat(silence) and not stall.verdict:
        if stall.roots:
            notes.insert(0, text.sentence(f"{text.ranks(stall.roots)} had not come either"))
        return unreachable_verdict(job, silence, stall.waits, notes, prefix)

    where = evidence.place(job, call)
    needs = dict.fromkeys(wait.need for wait in stall.waits)
    queued = {rank: own for need in needs for rank, own in need.queued.items() if rank in stall.roots}
    # A rank whose stream is stuck behind other work on its GPU counts as frozen too.
    frozen = [rank for rank in stall.roots if job.frozen(rank) or rank in queued]
    unseen_roots = [rank for rank, via in stall.roots.items() if _may_have_come(job, rank, via)]
    culprits = tuple(sorted(stall.roots.keys() - unseen_roots))
    blocks = _describe_roots(job, stall, queued)
    if stall.verdict:  # Only a warning rewords it.
        cause = stall.verdict.cause
        culprits = stall.verdict.culprits
        blocks = []
        what = f"{_name(call.kind)} is held up by an earlier failure"
        notes.insert(0, f"That failure: {headline(stall.verdict)}")
        notes.append("Start with that failure, which the ranks that got it may have caught.")
    elif frozen:
        # Blaming the others too would call them frozen; they are still shown.
        cause = Cause.FROZEN
        culprits = tuple(sorted(frozen))
        states = {_frozen_state(job, rank) for rank in frozen}
        state = states.pop() if len(states) == 1 else "frozen"
        what = f"{text.ranks(culprits)} {'are' if len(culprits) > 1 else 'is'} {state}"
        notes += dict.fromkeys(_FROZEN_NEXT_STEPS[_frozen_state(job, rank)] for rank in frozen)
    elif culprits:
        cause = Cause.ABSENT
        via = stall.roots[culprits[0]].call
        what = f"{text.ranks(culprits)} {_what_is_missing(job, via, limit, len(culprits))}"
        where = "" if via.kind is Kind.CREATE else evidence.place(job, via)
        notes.append(_absent_next_step(job, culprits, via, limit))
    elif unseen_roots:
        cause = Cause.ABSENT
        what = (
            f"{_name(call.kind)} does not finish, and the calls of {text.ranks(unseen_roots)} are not known"
        )
        notes.append("Read their output for a warning of hangless, and check that every rank is watched.")
    else:
        cause = Cause.TRANSPORT
        all_entered = (stall.all_entered or stall.source).call
        what = f"all ranks entered {_name(all_entered.kind)}, but nothing moves"
        where = evidence.place(job, all_entered)
        blocks = [["No rank is at fault: the calls agree, and the engine has stopped carrying their data."]]
        next_step = "Check the hosts and the network. If they are sound, keep the report for a bug report."
        if job.groups[all_entered.group].watched:
            blocks = [["No rank can be singled out: the calls agree, as far as torch records them."]]
            next_step = "Check that all ranks pass the same root and split sizes, and check the network."
        if all_entered.on_stream:
            blocks = [["No rank can be singled out: every stream has reached the call."]]
            if job.groups[all_entered.group].watched:
                blocks = [[_ALL_HOSTS_ENTERED]]
            next_step = _stream_advice(all_entered)
        if silent:
            unseen = silent_hosts.on_hosts(job, silent)
            what = f"{_name(all_entered.kind)} does not finish, and {unseen} cannot be seen"
            blocks = [silent_hosts.cannot_be_seen(job, silent)]
            next_step = "Read the output of the ranks that cannot be seen, and check the network."
        notes.append(next_step)
        blocks.append(evidence.engine_error(stall.waits))
    message = text.compose(
        f"{prefix}{what} ({where})" if where else f"{prefix}{what}",
        *blocks,
        ["Waiting:", *evidence.waiting(job, (wait for wait in stall.waits if wait.rank not in queued))],
        parting_of_waits(stall.waits, map(job.rank, stall.roots)),
        evidence.divergence(job, {wait.call.group for wait in stall.waits}),
        notes,
    )
    return Verdict(cause, culprits, message)


def _may_have_come(job: JobIndex, rank: int, via: Wait) -> bool:
    return may_have_come(job.rank(rank), job.groups[via.call.group], via.call)


def _name(kind: Kind) -> str:
    """What a sentence calls a call of this kind."""
    return "the creation of a group" if kind is Kind.CREATE else str(kind)


def _what_is_missing(job: JobIndex, via: Operation, limit: Limit, count: int) -> str:
    """As in "did not come to all_reduce", of this many ranks for which the call `via` waits."""
    not_yet = "have not yet" if count > 1 else "has not yet"
    if via.kind is Kind.CREATE:
        group = evidence.place(job, via)
        return f"{not_yet} joined {group}" if limit is Limit.WARNING else f"did not join {group}"
    return f"{not_yet if limit is Limit.WARNING else 'did not'} come to {text.other_side(via.kind)}"


def _absent_next_step(job: JobIndex, culprits: tuple[int, ...], via: Operation, limit: Limit) -> str:
    if not any(rank in job.ranks for rank in culprits):
        return "Check that every rank was started, and read the output of those that are missing."
    if via.kind is Kind.CREATE and not any(job.rank(rank).has_ledger for rank in culprits):
        return (
            "Find out what keeps it. If it is only slow to start, give init_process_group a longer timeout."
        )
    if via.kind is Kind.CREATE:
        return "Make sure that every rank creates every group, in the same order, and see what held it up."
    if limit is Limit.ENDED:
        return "Find out what kept it after its last call, or which branch made it skip this one."
    if job.groups[via.group].watched and limit is Limit.TIMEOUT:
        return "If a rank is slow there on purpose, give the group a longer timeout."
    return "If a rank is slow there on purpose, wrap that section in hangless.grace()."


def _stream_advice(call: Operation) -> str:
    """What to check when every stream has reached this call, and it still does not finish."""
    if call.kind in POINT_TO_POINT:
        return "Check that the sizes agree, and that ranks which send to each other use batch_isend_irecv."
    sizes = ""
    if call.kind is Kind.ALL_TO_ALL:
        sizes = "the sizes, which are compared only among ranks that are stuck, "
    return f"Check {sizes}the network, and whether another stream's kernel keeps NCCL's from running."


def _frozen_state(job: JobIndex, rank: int) -> str:
    """The words that complete "rank 2 is"."""
    state = job.rank(rank)
    if not job.frozen(rank):
        return "stuck behind earlier work on the GPU"
    if state.stopped:
        return "stopped"
    return "holding the GIL" if state.gil_held else "silent"


def _describe_roots(job: JobIndex, stall: Stall, queued: dict[int, Operation]) -> list[list[str]]:
    """A paragraph for each set of the stall's roots that are in the same place, the frozen ones first."""
    order = sorted(stall.roots, key=lambda rank: (not (job.frozen(rank) or rank in queued), rank))
    places = ((rank, _whereabouts(job, rank, stall.roots[rank], queued.get(rank))) for rank in order)
    alike = list(text.fold(places).items())
    blocks = []
    for (state, *lines), ranks in alike[:_MAX_ROOTS_SHOWN]:
        first = job.rank(ranks[0])
        process = f" (pid {first.pid})" if len(ranks) == 1 and first.pid else ""
        blocks.append([text.sentence(f"{text.ranks(ranks)}{process}: {state}"), *lines])
    if rest := [rank for _, ranks in alike[_MAX_ROOTS_SHOWN:] for rank in ranks]:
        blocks.append([f"... and {text.ranks(rest)}, elsewhere."])
    return blocks


def _whereabouts(job: JobIndex, number: int, via: Wait, queued: Operation | None) -> tuple[str, ...]:
    """Lines on what this rank does instead of the call that `via` waits for: its state, then its stacks."""
    rank = job.rank(number)
    if number not in job.ranks and _may_have_come(job, number, via):
        return ("not watched, so nothing is known of it",)
    if number not in job.ranks:
        return ("never reached hangless, so it may not have started or not have called init_process_group",)
    if rank.stopped:
        facts = ["stopped by a signal or a debugger"]
    elif rank.gil_held:
        facts = ["a thread holds the GIL and lets no other run"]
    elif job.frozen(number):
        silence = text.seconds(round(job.last_heartbeat - rank.heartbeat_at))
        facts = [f"silent for the last {silence} of the job, so stopped, holding the GIL or already dead"]
    elif queued:
        facts = ["its host made the call, but its CUDA stream is stuck behind earlier work on the device"]
    elif job.ended:
        facts = ["elsewhere until the job ended"]
        if rank.stacks and rank.stacks.moving is not None:
            facts[0] += ", and moving" if rank.stacks.moving else ", and its stack was not moving"
    elif rank.stacks is None or rank.stacks.moving is None:
        facts = ["alive"]
    else:
        facts = ["alive, and moving" if rank.stacks.moving else "alive, and its stack is not moving"]
    is_starting = not rank.has_ledger and via.call.kind is Kind.CREATE
    if is_starting:
        facts.append("has not reached init_process_group")
    if rank.has_ledger and job.issued(number, via.call.group) < 0:
        facts.append(f"never created {text.group(job.groups[via.call.group])}")
    if grace := next((grace for grace in rank.graces if grace.ended_at is None), None):
        facts.append(f"in a grace of {text.seconds(grace.seconds)} ({text.clean(grace.reason, 60)})")
    if not is_sampled_during(rank, via.call):
        facts.append("its latest calls could not be read")
    if rank.unrecorded:
        facts.append(f"has {text.plural(rank.unrecorded, 'pending call')} that found no room in its ledger")
    return (
        "; ".join(facts),
        *(f"  {line}" for line in evidence.stacks(rank)),
        *_oldest_queued(job, number, queued),
        *([] if is_starting else [evidence.last_call(job, rank)]),
    )


def _oldest_queued(job: JobIndex, rank: int, needed: Operation | None) -> list[str]:
    """A line on the rank's queued CUDA call: the needed one, or else its oldest.

    Even if its host has not made the needed call, the reason may be that it waits for the device.
    """
    call = needed or next((call for call in job.pending[rank] if call.queued), None)
    return [f"Still queued: {evidence.call_at(job, call)}."] if call else []
