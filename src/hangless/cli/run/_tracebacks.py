"""Prints the tracebacks of the ranks that a verdict has ended, with equal ones merged."""

from __future__ import annotations

from collections.abc import Iterable

from hangless.cli._terminal import print_notice, print_text
from hangless.diagnosis import _text as text
from hangless.record._run_folder import ProcessState
from hangless.record._verdict import Cause

# With these causes it matters how the waiting ranks came to their calls. With the others they were only
# victims, and their tracebacks would push the culprit's off the screen.
_CAUSES_IN_THE_CALLS = (Cause.MISMATCH, Cause.DEADLOCK, Cause.ABSENT, Cause.EXITED)
_MAX_TRACEBACKS = 3


def print_tracebacks(states: Iterable[ProcessState]) -> None:
    """Those that hold an exception of the program's own come first, and are printed whatever the cause."""
    telling = [
        (not state.has_own_error, state.launcher_rank, state.traceback)
        for state in states
        if state.launcher_rank is not None
        and state.verdict
        and (state.has_own_error or state.verdict.cause in _CAUSES_IN_THE_CALLS)
    ]
    merged = list(text.fold((rank, traceback) for _, rank, traceback in sorted(telling)).items())
    for traceback, ranks in merged[:_MAX_TRACEBACKS]:
        print_notice(f"the exception on {text.ranks(ranks)}:")
        print_text(traceback, stderr=True)
    if rest := [rank for _, ranks in merged[_MAX_TRACEBACKS:] for rank in ranks]:
        print_notice(f"the exceptions on {text.ranks(rest)} are left out; hangless explain shows them")
