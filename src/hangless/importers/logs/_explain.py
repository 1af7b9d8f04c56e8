"""Says what happened to a job, from all that has been read of its logs."""

from __future__ import annotations

from collections.abc import Iterator

from hangless.diagnosis import _text as text
from hangless.importers._result import Conclusion, ImportedJob, Result, build_result
from hangless.importers.logs._events import Role
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._job import LoggedJob
from hangless.importers.logs._timeline import Timeline
from hangless.importers.logs.rules import _calls, _faults, _printed, _reports, _silence, _surroundings
from hangless.record._verdict import Cause

_RECORD_ALL_CALLS = "PyTorch's Flight Recorder: TORCH_FR_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1."
_LOG_THE_LAYOUT = (
    "NCCL_DEBUG=INFO, which logs the job's size and each rank's host. Keep the logs of all hosts."
)


def explain_logs(facts: LogFacts) -> Result:
    """Explain the last attempt that failed."""
    timeline = Timeline(facts)
    job = LoggedJob(timeline)
    imported = ImportedJob(
        job.snapshot,
        "failure line",
        job.incomplete_groups,
        gaps=list(_gaps(timeline)),
        mentioned={event.rank for event in timeline.all_events if event.rank is not None},
        is_size_known=timeline.roster.is_size_known,
        next_run=[_RECORD_ALL_CALLS, _LOG_THE_LAYOUT],
    )
    conclusion = _printed.with_printed_verdict(timeline, _diagnose(timeline, job, imported))
    return build_result(imported, conclusion)


def _diagnose(timeline: Timeline, job: LoggedJob, imported: ImportedJob) -> Conclusion:
    """Try the rules, those with the best evidence first."""
    recorded = _calls.recorded(timeline, job, imported)
    mismatch = recorded if recorded and recorded.verdict.cause is Cause.MISMATCH else None
    found = (
        _surroundings.lost_hosts(timeline)
        or _reports.different_calls(timeline)
        or mismatch
        or _faults.firm_fault(timeline)
        or _surroundings.fault_of_the_job(timeline)
    )
    if found:
        return found
    if absence := _reports.named_absence(timeline) or recorded or _silence.silent_rank(timeline, job):
        return _faults.reason_for(absence, timeline) or absence
    return (
        _faults.doubtful_fault(timeline)
        or _surroundings.network_fault(timeline)
        or _calls.out_of_step(timeline, job)
        or _calls.all_stuck(timeline, job)
        or _faults.unowned_exception(timeline)
        or _surroundings.failed_start(timeline)
        or _faults.first_exit(timeline)
        or _surroundings.stop(timeline)
        or _silence.unknown(timeline)
    )


def _gaps(timeline: Timeline) -> Iterator[str]:
    """The missing evidence that concerns the whole log."""
    roster = timeline.roster
    if not roster.is_size_known:
        yield "The number of ranks is not logged" + (
            f"; it is at least {roster.size}." if roster.size > 1 else "."
        )
    elif not roster.is_size_announced:
        yield f"The number of ranks is taken from the words world_size={roster.size}."
    if timeline.is_cut_off:
        yield "A log ends in the middle of a line, so its last lines may be lost."
    if ownerless := [
        event for event in timeline.events if event.rank is None and event.role is Role.TIMED_OUT
    ]:
        yield f"No global rank is named for {text.plural(len(ownerless), 'timeout')}."
    if timeline.has_earlier_attempts:
        yield "The log holds several attempts; only the last that failed is explained."
