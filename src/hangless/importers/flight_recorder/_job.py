"""Says what happened to a job, from its ranks' dumps."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._silent_hosts import silent_rank
from hangless.importers._diagnose import explain_waits, graph_of
from hangless.importers._disagreements import find_disagreement
from hangless.importers._finding import Finding, RankCall
from hangless.importers._result import Certainty, Quote, Result, build_result
from hangless.importers.flight_recorder._gpus import find_stalled_gpus
from hangless.importers.flight_recorder._join import DumpedJob, join_dumps, members_in
from hangless.importers.flight_recorder._last_resorts import explain_by_what_is_missing
from hangless.importers.flight_recorder._summary import Dump
from hangless.record._snapshot import POINT_TO_POINT, State
from hangless.record._verdict import Area, Cause

_NO_WAIT_TIMES = (
    "Dumps do not say how long a call had waited. If the job was still running, it may have gone on."
)
_TIMING = "TORCH_NCCL_ENABLE_TIMING=1, with which dumps show whose GPU has started a call."
_DUMP_ON_TIMEOUT = (
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1, with TORCH_FR_DUMP_TEMP_FILE on a disk that outlives the job."
)
_LAUNCH_BLOCKING = "CUDA_LAUNCH_BLOCKING=1, which is slow, but stops the host at the line of a bad kernel."


def explain_dumps(
    dumps: Mapping[int, Dump], damaged: Collection[int] = (), files: Mapping[int, str] | None = None
) -> Result:
    """Explain a job from each rank's dump. Raises UnreadableError.

    `damaged` are the ranks whose files were unreadable, and `files` has the path of each dump.
    """
    dumped = join_dumps(dumps, damaged)
    found = find_disagreement(dumped) or _explain_waits(_without(dumped, dumped.outdated))
    if found is None or (
        found.conclusion.certainty is Certainty.UNKNOWN and not _has_unfinished_call(dumped)
    ):
        return build_result(dumped, None)
    cause = found.conclusion.verdict.cause
    if found.conclusion.certainty is not Certainty.CERTAIN:
        dumped.gaps.append(_NO_WAIT_TIMES)
    conclusion = dataclasses.replace(
        found.conclusion,
        area=Area.CODE if cause in (Cause.MISMATCH, Cause.DEADLOCK) else None,
        quotes=tuple(_quote(dumped, call, files or {}) for call in found.calls),
    )
    is_firm = conclusion.certainty in (Certainty.CERTAIN, Certainty.LIKELY)
    if is_firm and (doubt := _doubt_about_culprits(dumped, found)):
        dumped.gaps.insert(0, doubt)
        conclusion = dataclasses.replace(conclusion, certainty=Certainty.POSSIBLE)
    dumped.next_run = _settings_for_next_run(dumped, cause)
    return build_result(dumped, conclusion)


def _explain_waits(dumped: DumpedJob) -> Finding | None:
    """Try the rules for unfinished calls, those with the best evidence first."""
    graph = graph_of(dumped.job)
    if not graph.waits:
        return None
    stalled = find_stalled_gpus(dumped, graph)
    if stalled is None:
        return explain_waits(dumped, graph) or explain_by_what_is_missing(dumped, graph)
    if stalled.conclusion.certainty is Certainty.LIKELY:
        return stalled
    # These ranks' dumps may only be a moment older, so a fault that shows without them comes first.
    others = _without(dumped, stalled.conclusion.verdict.culprits)
    return explain_waits(others, graph_of(others.job)) or stalled


def _without(dumped: DumpedJob, ranks: Collection[int]) -> DumpedJob:
    """The job as if these ranks had left no dump."""
    left_out = set(ranks)
    snapshots = tuple(silent_rank(rank.rank) if rank.rank in left_out else rank for rank in dumped.job.ranks)
    return dataclasses.replace(dumped, job=replace(dumped.job, ranks=snapshots))


def _has_unfinished_call(dumped: DumpedJob) -> bool:
    """Whether a dump itself shows one. Otherwise it is only inferred that a call failed."""
    return any(call.state is State.PENDING for dump in dumped.dumps.values() for call in dump.operations)


def _doubt_about_culprits(dumped: DumpedJob, found: Finding) -> str:
    """A sentence on what the dumps leave out that could clear the culprits. Empty if there is nothing."""
    verdict = found.conclusion.verdict
    keys = {call.group for _, call in found.calls}
    if (
        verdict.cause in (Cause.MISMATCH, Cause.DEADLOCK)
        and verdict.culprits
        and keys & dumped.unlisted_groups
    ):
        return "The ranks differ, but which side is the minority holds only if no dump was lost."
    if verdict.cause in (Cause.ABSENT, Cause.DEADLOCK):
        involved = verdict.culprits if verdict.cause is Cause.ABSENT else dumped.dumps
        for rank in involved:
            dump = dumped.dumps.get(rank)
            lacking = keys - dump.groups.keys() if dump and dump.omits_finished_calls else ()
            if any(rank in members_in(dumped.groups[key].ranks) for key in lacking):
                return f"The dump of rank {rank} leaves out finished calls, and may have left out this one."
    if verdict.cause is Cause.ABSENT:
        for rank in verdict.culprits:
            dump = dumped.dumps.get(rank)
            last = dump.groups[dump.operations[-1].group] if dump and dump.operations else None
            if last and not (last.outcomes_known or last.is_default):
                return f"The last call of rank {rank} may have failed for want of a rank whose dump was lost."
    return ""


def _quote(dumped: DumpedJob, quoted: RankCall, files: Mapping[int, str]) -> Quote:
    """The entry of a call, as in "entry 80: nccl:all_reduce, operation 7 of group 0, float32[8], started"."""
    rank, call = quoted
    record_id, label = dumped.dumps[rank].entry_of(call)
    name = dumped.groups[call.group].name
    group = f"group {text.clean(name, 48)}" if name else "a group without a name"
    words = [
        label.name,
        f"in {group}" if call.kind in POINT_TO_POINT else f"operation {call.seq} of {group}",
        f"{call.dtype}[{call.count}]" if call.dtype else "",
        f"its batch {label.state}" if label.is_in_batch else label.state,
        "retired" if label.retired and label.state != "completed" else "",
    ]
    return Quote(
        files.get(rank, f"rank {rank}"), None, f"entry {record_id}: {', '.join(filter(None, words))}"
    )


def _settings_for_next_run(dumped: DumpedJob, cause: Cause) -> list[str]:
    """The settings that would supply what these dumps lack."""
    settings: list[str] = []
    if cause is Cause.MISMATCH or not any(group.is_on_gpu for group in dumped.groups.values()):
        return settings
    # The newer backends' dumps never show that a call has started.
    can_show_starts = any(group.backend == "nccl" for group in dumped.groups.values())
    if can_show_starts and not all(dump.has_start_times for dump in dumped.dumps.values()):
        settings.append(_TIMING)
    if dumped.outdated or len(dumped.dumps) < dumped.job.world_size:
        settings.append(_DUMP_ON_TIMEOUT)
    if cause is Cause.FROZEN:
        settings.append(_LAUNCH_BLOCKING)
    return settings
