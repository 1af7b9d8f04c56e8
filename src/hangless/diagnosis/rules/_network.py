"""The rules for calls that need a lost host, and for connections that broke through no rank's fault."""

from __future__ import annotations

from collections.abc import Sequence

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model import _silent_hosts as silent_hosts
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.record._snapshot import Silence
from hangless.record._verdict import Cause, Verdict

_DEATH_REPORT_TIMEOUT = 1.0
"""How long a broken connection waits before the network may be blamed.

It is usually the first sign of a death, whose report is still on its way.
"""
_HEARTBEATS_TIMEOUT = 2.5
"""How long a broken connection waits for all members to show that they are alive.

By then a host that has sent no news since the error is marked as silent.
"""


def find_unreachable(graph: WaitGraph, findings: Findings) -> None:
    """Fails the calls that need a host which has been silent for `unreachable_after`.

    Silence alone fails no call: only the monitors may have lost contact, while the data flows. So the call
    must also have broken, or have waited about as long. While the host's monitor may be about to be replaced,
    the call does not even time out, since a rank there may be inside a `grace` block.
    """
    job = graph.job
    if not job.silences:
        return
    # By the identity of a need's tuple of silent ranks, which a group's calls share and which may be long.
    silences: dict[int, Silence | None] = {}
    cut_off: list[Wait] = []
    held: list[Wait] = []
    for wait in graph.waits:
        need = wait.need
        if not need.silent or wait.call.group in findings.closed:
            continue
        if need.any_one and not wait.broken and len(need.ranks) > len(need.silent) + 1:
            continue  # A rank that can be seen may yet send.
        if id(need.silent) not in silences:
            silences[id(need.silent)] = silent_hosts.longest_silence(job, need.silent)
        silence = silences[id(need.silent)]
        if silence is None:
            continue
        if not silent_hosts.is_past_limit(silence):
            if silence.monitor_may_return and not job.ended:
                held.append(wait)
        elif wait.broken or wait.waited >= silent_hosts.min_similar_duration(silence.limit or 0.0):
            cut_off.append(wait)
    if silence := silent_hosts.longest_silence(job, silent_hosts.needed_by(cut_off)):
        waits = _with_those_behind(graph, findings, cut_off)
        note = f"A host counts as lost after {text.seconds(silence.limit or 0.0)} (unreachable_after)."
        findings.fail(unreachable_verdict(job, silence, waits, [note]), _groups(waits), waits)
    if held:
        findings.hold(_groups(_with_those_behind(graph, findings, held)))


def find_broken(graph: WaitGraph, findings: Findings) -> None:
    """Fails the groups in which a connection broke. It runs after the rules that could name a rank."""
    job = graph.job
    first: dict[str, Wait] = {}  # By group, the call that broke first.
    for wait in graph.waits:
        if wait.broken and wait.call.error_at <= first.get(wait.call.group, wait).call.error_at:
            first[wait.call.group] = wait
    for key, wait in sorted(first.items(), key=lambda item: item[1].call.error_at):
        age = job.now - wait.call.error_at
        if (
            key in findings.closed
            or age < _DEATH_REPORT_TIMEOUT
            or _was_broken_by_timeout(graph, findings, key)
            or silent_hosts.longest_silence(job, wait.need.silent)
        ):
            continue
        if age >= _HEARTBEATS_TIMEOUT or job.all_alive_since(key, wait.call.error_at):
            waits = _with_those_behind(graph, findings, [wait])
            message = text.compose(
                f"a connection broke during {wait.call.kind} ({evidence.place(job, wait.call)})",
                silent_hosts.cannot_be_seen(job, job.silent_members(key)) or _who_may_be_at_fault(job, key),
                evidence.engine_error(waits),
                ["Waiting:", *evidence.waiting(job, waits)],
                ["Check the network, and the output of the ranks at the other end."],
            )
            findings.fail(Verdict(Cause.TRANSPORT, (), message), _groups(waits), waits)


def _who_may_be_at_fault(job: JobIndex, key: str) -> list[str]:
    """A watched rank is unknown until its host has been found, which goes on in the background."""
    if unknown := [rank for rank in job.groups[key].members if rank not in job.ranks]:
        return [f"Nothing is known here of {text.ranks(unknown)}, so the fault may lie there."]
    return ["No rank is at fault: none has died, left or aborted."]


def _was_broken_by_timeout(graph: WaitGraph, findings: Findings, key: str) -> bool:
    """Whether this group is watched and a call of it has timed out, at which Gloo closes its connections."""
    return graph.job.groups[key].watched and any(wait.call.overdue for wait in findings.waits_in([key]))


def unreachable_verdict(
    job: JobIndex, silence: Silence, waits: Sequence[Wait], notes: Sequence[str], prefix: str = ""
) -> Verdict:
    """The verdict that blames the ranks which have been silent about as long as `silence`."""
    culprits = silent_hosts.ranks_lost_with(job, silence)
    call = next(wait.call for wait in waits if wait.need.silent)
    message = text.compose(
        f"{prefix}{silent_hosts.on_hosts(job, culprits)} cannot be reached ({evidence.place(job, call)})",
        silent_hosts.host_table(job, culprits),
        evidence.engine_error(waits),
        ["Waiting:", *evidence.waiting(job, waits)],
        [
            *notes,
            "If those hosts still run, they report this side as unreachable. Check them and the network.",
        ],
    )
    return Verdict(Cause.UNREACHABLE, culprits, message)


def _with_those_behind(graph: WaitGraph, findings: Findings, failed: list[Wait]) -> list[Wait]:
    """These waits, all that share a need with them, and all that are held up behind those."""
    waits = [wait for need in dict.fromkeys(wait.need for wait in failed) for wait in need.waits]
    held = [wait.rank for wait in waits if graph.blocks_its_rank(wait)]
    return list(dict.fromkeys(waits + graph.waits_behind(held, findings.closed)))


def _groups(waits: list[Wait]) -> set[str]:
    return {wait.call.group for wait in waits}
