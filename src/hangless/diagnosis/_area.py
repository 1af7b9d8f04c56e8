"""Whether the evidence behind a verdict points to the code, the set-up or the hardware.

Hosts are drained over the answer, so it is None wherever the evidence fits more than one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from hangless.diagnosis._gpu_errors import Trouble, gpu_error, gpu_error_in
from hangless.diagnosis.model._silent_hosts import MAX_HEARTBEAT_GAP, is_past_limit
from hangless.record._snapshot import Failure, GpuFault, JobSnapshot, Kind, RankSnapshot, State
from hangless.record._verdict import Area, Cause

_CRASH_SIGNALS = ("SIGSEGV", "SIGILL", "SIGFPE")
_NEED_ALL = (Kind.BARRIER, Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)
_OF_THE_SETUP = re.compile(
    r"^[\w.]*(?:ImportError|ModuleNotFoundError|PermissionError)|^(?:[\w.]*Array)?MemoryError"
    r"|Cannot allocate memory|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
    r"|No space left on device|Disk quota exceeded|Too many open files|can't start new thread|bad_alloc"
    r"|Found no NVIDIA driver|driver on your system is too old|No CUDA GPUs are available"
    r"|DataLoader worker \(pid \d+\) is killed by signal: (?:Killed|Bus error)"
)
# Files, connections and libraries fail for reasons of every kind, and so do waits for other processes.
_OF_ANY_KIND = re.compile(
    r"^[\w.]*(?:(?:OS|IO|NotFound|Connection\w*|BrokenPipe|EOF|Timeout|Dist\w*|Collective|Accelerator)Error"
    r"|KeyboardInterrupt|(?:Checkpoint|Signal)Exception|ClientError|RemoteDisconnected|IncompleteRead)\b"
    r"|^[\w.]*(?:URL|HTTP|SSL)|\[Errno |PytorchStream|inline_container"
    r"|by peer|exited unexpectedly|killed by signal|[Tt]imed? ?out|NCCL|[Gg]loo|CUDA|CUBLAS|cuDNN|HIP error"
)


def area_of(cause: Cause, culprits: Sequence[RankSnapshot], job: JobSnapshot) -> Area | None:
    """Where the fault lies, if the snapshots of all culprits agree on that."""
    if cause in (Cause.MISMATCH, Cause.DEADLOCK):
        return Area.CODE
    if cause is Cause.UNREACHABLE:
        return Area.HARDWARE if _are_hosts_lost(culprits, job) else None
    areas = {_area_of_rank(cause, rank) for rank in culprits}
    return areas.pop() if len(areas) == 1 else None


def _are_hosts_lost(culprits: Sequence[RankSnapshot], job: JobSnapshot) -> bool:
    """Whether the culprits' hosts, or their links, are down, and not only the job's processes there."""
    silences = [rank.silence for rank in culprits]
    if not silences or not all(each and each.ever_heard and not each.kernel_answered for each in silences):
        return False
    # If most hosts seem to be gone, it is more likely this side that has been cut off.
    # Those that were never heard count too, although no verdict names them.
    lost = {rank.host for rank in job.ranks if rank.silence}
    is_minority = len(lost) <= len({rank.host for rank in job.ranks if not rank.silence})
    longest = max(filter(None, silences), key=lambda each: each.seconds)
    began_at = job.now - longest.seconds
    return is_minority and is_past_limit(longest) and not _has_data_flowed(culprits, job, began_at)


def _has_data_flowed(culprits: Sequence[RankSnapshot], job: JobSnapshot, since: float) -> bool:
    """Whether a call that needs a culprit was made and finished while its host was silent.

    The host was then up, and a firewall keeps only the monitors apart.
    """
    named = {rank.rank for rank in culprits}
    members = {view.key: view.members for rank in job.ranks for view in rank.groups}
    shared = {key for key, ranks in members.items() if not named.isdisjoint(ranks)}
    return any(
        (call.kind in _NEED_ALL and call.group in shared)
        or (call.kind is Kind.RECV and call.partner in named)
        for rank in job.ranks
        for call in rank.operations
        if call.state is State.DONE and call.issued_at > since + 2 * MAX_HEARTBEAT_GAP
    )


def _area_of_rank(cause: Cause, rank: RankSnapshot) -> Area | None:
    if cause is Cause.RAISED:
        failure = last_failure(rank)
        return area_of_exception(failure) if failure else None
    if cause is Cause.DIED:
        return Area.CODE if rank.death and rank.death.signal in _CRASH_SIGNALS else None
    if cause is Cause.EXITED:  # A program may well exit because it was told to, or has found a fault.
        status = (rank.left and rank.left.status) or (rank.death and rank.death.status)
        return None if rank.signal or status or (rank.left and rank.left.status_follows) else Area.CODE
    return None


def last_error(rank: RankSnapshot) -> GpuFault | Failure | None:
    """The error for which a rank is blamed: one that has ended its use of CUDA, or else its latest."""
    if rank.gpu_faults and rank.gpu_faults[-1].is_sticky:
        return rank.gpu_faults[-1]
    ends = filter(None, (rank.left, *(view.left for view in rank.groups)))
    errors: list[tuple[float, GpuFault | Failure]] = [(end.at, end.failure) for end in ends if end.failure]
    errors += [(fault.at, fault) for fault in rank.gpu_faults]
    return max(errors, key=lambda pair: pair[0])[1] if errors else None


def last_failure(rank: RankSnapshot) -> Failure | None:
    """The exception of `last_error`."""
    error = last_error(rank)
    return error.failure if isinstance(error, GpuFault) else error


def area_of_exception(failure: Failure) -> Area | None:
    """Where the fault behind an exception lies. A GPU's error counts even if another exception wraps it."""
    for each in (failure, *failure.earlier):
        error = gpu_error_in(each)
        # A program may have got over the others, and then have failed for a reason of its own.
        if error and (each is failure or error.is_sticky):
            if error.trouble in (Trouble.OUT_OF_MEMORY, Trouble.KERNEL):
                return Area.CODE
            # CUDA's other error for a link is as often a kernel's bad address.
            return Area.HARDWARE if error.reason.startswith("uncorrectable") else None
    exception = f"{failure.type}: {failure.text}"
    if _OF_THE_SETUP.search(exception):
        return Area.SETUP
    return None if _OF_ANY_KIND.search(exception) or gpu_error(failure.text) else Area.CODE
