"""The repeat path of CUDA calls: one with the signature of an earlier one is launched without its checks.

`_native.cuda_signature` gives the signature. Every Python frame and lookup here shows in the cost of a call.
"""

from __future__ import annotations

from typing import Any

from hangless._native import known_site
from hangless.c10d._runner import FINISHED
from hangless.compat import _cuda
from hangless.compat._world import OPTION_TYPES
from hangless.engines.nccl._call import CudaCallInfo, StreamCall
from hangless.group._group import Group
from hangless.group.cuda._group import CudaGroup
from hangless.group.cuda._work import StreamWork
from hangless.record._layout import FAILED

OPTION_FIELDS = {
    options: tuple(field for field in ("asyncOp", "reduceOp", "rootRank") if hasattr(options, field))
    for options in OPTION_TYPES
}
"""What in torch's options makes a difference to a call's record."""


def repeat(group: Group, signature: object, name: str, args: tuple[Any, ...]) -> Any:
    """Makes a call like an earlier one without checking it again. Returns None if it has done nothing."""
    cuda: Any = group.cuda
    comm = cuda.comm
    known = comm.repeats.get(signature)
    if known is None or group.hook or not group.allows_shortcut:
        return None
    if comm.stopped or _cuda.is_capturing():  # In this order: a forked child must not call CUDA.
        return None
    info, backend_stream = known
    sites = group.sites
    site = known_site(sites.roles, sites.by_line) or sites.here()
    call = StreamCall(comm, info, site.number, group.timeout_ns)
    calls = (call,)
    try:
        work = comm.launch_again(calls, backend_stream, name, args)
    except BaseException as error:  # As in `StreamComm.launch`, and then in `_run`.
        if not comm.on_launch_error(calls, error):
            group.on_exception(error)
            raise
    if call.state == FAILED:
        raise cuda.supervised.error()
    if cuda.context.had_verdict:
        cuda.async_errors.start_afresh()
    return FINISHED if backend_stream is None else StreamWork(cuda, calls, work)


def remember(cuda: CudaGroup, signature: object, info: CudaCallInfo, device: int, blocking: bool) -> None:
    """Lets later calls with this signature take the repeat path, if this one was simply launched."""
    needs_more = cuda.settings.strict or cuda.blocking_wait or cuda.settings.call_sites != "off"
    if signature and not needs_more and not _cuda.is_capturing():
        cuda.comm.remember(signature, info, device, blocking)
