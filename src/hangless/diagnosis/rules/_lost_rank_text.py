"""The verdict on ranks that died, exited, raised or aborted, or whose GPU has failed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _exceptions as exceptions
from hangless.diagnosis import _gpu_text as gpu_text
from hangless.diagnosis import _text as text
from hangless.diagnosis._gpu_errors import GpuError, Trouble
from hangless.diagnosis._parting import parting_of_waits
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._root_cause import RootCause
from hangless.diagnosis.model._silent_hosts import cannot_be_seen
from hangless.record._snapshot import (
    POINT_TO_POINT,
    Abort,
    Death,
    Departure,
    Failure,
    Kind,
    RankSnapshot,
    State,
)
from hangless.record._verdict import Cause, Verdict

_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGTRAP")
_GPU_WORDS = re.compile(r"cuda|cublas|cudnn|nccl|gpu", re.IGNORECASE)
_FIND_THE_SENDER = (
    "If nobody meant to stop it, find out what sent the signal, such as a scheduler's time limit."
)


class _Account(NamedTuple):
    """What a verdict says of how a rank went."""

    what: str
    """The words of the headline that follow the ranks."""
    details: list[str]
    next_step: str


def lost_rank_verdict(
    job: JobIndex, root_causes: list[RootCause], waits: Sequence[Wait] = (), keys: Sequence[str] = ()
) -> Verdict:
    """The verdict on ranks that are gone, or aborted, for one cause.

    The first of them is described in full.
    """
    root_cause = min(root_causes, key=lambda root_cause: root_cause.at)
    if root_cause.verdict:
        return root_cause.verdict
    rank = job.ranks[root_cause.rank]
    culprits = tuple(sorted({rank for each in root_causes for rank in (each.rank, *each.alike)}))
    where = f" ({evidence.place(job, waits[0].call)})" if waits else ""
    if root_cause.abort:
        account = _aborted(job, root_cause.abort, keys, where)
    elif root_cause.gpu_error and root_cause.failure:
        account = _gpu_failed(job, root_cause, root_cause.gpu_error, root_cause.failure, culprits, where)
        if root_cause.gpu_error.trouble is Trouble.LINK and (lost := _fell_silent(job)):
            return _unexplained_link_error(job, culprits, account, lost)
    elif root_cause.failure:
        account = _raised(rank, root_cause.departure, root_cause.failure, where)
    elif root_cause.cause is Cause.EXITED:
        needed = f" while others needed {'them' if len(culprits) > 1 else 'it'}" if waits else ""
        account = _exited(job, root_causes, keys, needed + where)
    else:
        account = _died(rank, where)
    if not rank.has_ledger and not rank.silence and any(wait.call.kind is Kind.CREATE for wait in waits):
        account.details.append("It had not reached init_process_group.")
    elif not (root_cause.abort or root_cause.failure or (rank.silence and not rank.has_ledger)):
        account.details.append(evidence.last_call(job, rank))
    message = text.compose(
        f"{text.ranks(culprits)} {account.what}",
        account.details,
        ["Waiting:", *evidence.waiting(job, waits)] if waits else [],
        parting_of_waits(waits),
        evidence.divergence(job, keys),
        [_FIND_THE_SENDER if root_cause.signalled else account.next_step],
    )
    return Verdict(root_cause.cause, culprits, message)


def _process(rank: RankSnapshot) -> str:
    """As in "Rank 2 (pid 4102 on node7)"."""
    host = text.clean(rank.host, 64) or "this host"
    return text.sentence(f"{text.ranks([rank.rank])} (pid {rank.pid} on {host})").removesuffix(".")


def _how_it_left(left: Departure | None) -> str:
    """As in "destroyed the group at train.py:90 in main"."""
    if left is None:
        return "exited"
    return f"{left.how} at {text.line(left.site)}" if left.site else left.how


def _aborted(job: JobIndex, abort: Abort, keys: Sequence[str], where: str) -> _Account:
    reason = f": {text.clean(abort.reason, 160)}" if abort.reason else ""
    line = text.line(abort.site)
    if abort.interrupted:
        what = f"was interrupted while it waited{where}{reason}"
        return _Account(what, [f"It was waiting at {line}."], _FIND_THE_SENDER)
    count = len({job.parts(key) for key in keys})
    groups = text.group(job.groups[keys[0]]) if count == 1 else text.plural(count, "group")
    return _Account(
        f"aborted {groups}{reason}",
        [f"The abort came from {line}."],
        "Look at what led to that abort. The errors on other ranks only follow from it.",
    )


def _raised(rank: RankSnapshot, left: Departure | None, failure: Failure, where: str) -> _Account:
    mentions_gpu = any(_GPU_WORDS.search(each.text) for each in (failure, *failure.earlier))
    gpus = gpu_text.its_gpus(rank) if mentions_gpu else []
    return _Account(
        f"raised {exceptions.summary(failure)}{where}",
        [
            f"{_process(rank)} {_how_it_left(left)} with this exception:",
            *exceptions.traceback(failure),
            *gpus,
        ],
        "Fix that exception. The errors on other ranks only follow from it.",
    )


def _gpu_failed(
    job: JobIndex,
    root_cause: RootCause,
    error: GpuError,
    failure: Failure,
    culprits: Sequence[int],
    where: str,
) -> _Account:
    rank = job.ranks[root_cause.rank]
    left = root_cause.departure
    how = f"{_how_it_left(left)} with this exception" if left else "met this error in a CUDA call"
    details = [f"{_process(rank)} {how}:", *exceptions.traceback(failure)]
    if not left:
        details.append(evidence.last_call(job, rank))
    if len(culprits) > 1:
        details += ["Their GPUs:", *gpu_text.gpu_table([job.ranks[each] for each in culprits])]
    else:
        details += gpu_text.its_gpus(rank)
    what = gpu_text.what_happened(error, to_several=len(culprits) > 1)
    return _Account(what + where, details, error.trouble.value)


def _fell_silent(job: JobIndex) -> list[int]:
    return [rank for rank, silence in job.silences.items() if silence.ever_heard]


def _unexplained_link_error(
    job: JobIndex, ranks: Sequence[int], account: _Account, lost: list[int]
) -> Verdict:
    """A GPU gets such an error also when the host at the other end of a link is lost. So nobody is named."""
    headline = f"{text.ranks(ranks)} {account.what}"
    message = text.compose(headline, account.details, cannot_be_seen(job, lost), [account.next_step])
    return Verdict(Cause.TRANSPORT, (), message)


def _exited(job: JobIndex, root_causes: list[RootCause], keys: Sequence[str], ending: str) -> _Account:
    first = min(root_causes, key=lambda root_cause: root_cause.at)
    rank = job.ranks[first.rank]
    left = first.departure
    status = _exit_status(job, first)
    has_exited = left is None or left.how == "exited"
    with_status = f"{'' if has_exited else ' to exit'} with status {status}" if status else ""
    is_shared = all(_exit_status(job, other) == status for other in root_causes)
    if status:
        next_step = f"Read its own output, and look for what exits with status {status}."
    else:
        next_step = "Look for uneven data, or for a break or return that the other ranks did not take."
    return _Account(
        f"{left.how if left else 'exited'}{with_status if is_shared else ''}{ending}",
        [
            f"{_process(rank)} {_how_it_left(left)}{with_status}{_progress_phrase(job, rank, keys)}.",
        ],
        next_step,
    )


def _exit_status(job: JobIndex, root_cause: RootCause) -> int | None:
    """The status with which the rank's process ended, or else the one that its program asked for."""
    rank = job.ranks[root_cause.rank]
    ends = (rank.death, rank.left, root_cause.departure)
    return next((end.status for end in ends if end and end.status is not None), None)


def _died(rank: RankSnapshot, where: str) -> _Account:
    if rank.silence and not rank.has_ledger:
        host = text.clean(rank.host, 64) or "that host"
        details = [
            f"Every process of the job on {host} has ended, each rank together with its monitor.",
            "That happens when a container's first process ends, or when a scheduler kills a job step.",
        ]
        next_step = "Look up the exit status there, and check for the out-of-memory killer."
        return _Account(f"died{where}", details, next_step)
    death = rank.death or Death(0.0)
    if death.signal:
        what = f"died of {death.signal}"
        if death.signal == "SIGKILL":
            next_step = "If nobody killed it on purpose, look for the out-of-memory killer in dmesg."
        elif death.signal in _CRASH_SIGNALS:
            next_step = "Read its own output. To see the line that crashes, set PYTHONFAULTHANDLER=1."
        else:
            next_step = _FIND_THE_SENDER
    elif death.status is not None:
        what = f"died with exit status {death.status}"
        next_step = "Read its own output, and look for os._exit, or for a native library that calls exit."
    else:
        what = "died"
        next_step = "Read its own output, and look for the out-of-memory killer in dmesg."
    return _Account(what + where, [f"{_process(rank)} {what}.", *gpu_text.its_gpus(rank)], next_step)


def _progress_phrase(job: JobIndex, rank: RankSnapshot, keys: Sequence[str]) -> str:
    """How far the rank had come in the first of these groups that it belongs to."""
    key = next((key for key in keys if rank.rank in job.groups[key].members), None)
    if key is None:
        return ""
    group = text.group(job.groups[key])
    collectives = job.completed(rank.rank, key)
    if collectives < 0:
        return f" before it had created {group}"
    done = (call for call in rank.operations if call.group == key and call.state is State.DONE)
    transfers = any(call.kind in POINT_TO_POINT for call in done)
    besides = ", besides sends and receives" if transfers else ""
    return f" after {text.plural(collectives, text.operation(job.groups[key]))} in {group}{besides}"
