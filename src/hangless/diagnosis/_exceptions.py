"""The paragraphs on a user's exception: one that ended a rank, or one whose cleanup code is held up."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from msgspec.structs import replace

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex, is_blameless
from hangless.record._snapshot import Failure, RankSnapshot, State
from hangless.record._verdict import Verdict

# A long text is shown by this many lines from each end.
_LINES_AT_EACH_END = 3
_LINE_WIDTH = 230  # With its indent, that fits the longest line of a message.
# Of an exception that only led to another, the frames are shown from this many of the user's on.
_USER_FRAMES_OF_EARLIER = 2
_MAX_IN_FLIGHT_SHOWN = 2


def summary(failure: Failure) -> str:
    """As in "KeyError: 'label', in DataLoader worker process 0"."""
    where = ""
    if failure.earlier and failure.earlier[0].process:  # The rank's own exception only wraps that one.
        failure = failure.earlier[0]
        where = f", in {text.clean(failure.process, 60)}"
    first_line = text.clean(failure.text.strip().partition("\n")[0], 100)
    return f"{text.clean(failure.type, 60)}{': ' if first_line else ''}{first_line}{where}"


def traceback(failure: Failure) -> list[str]:
    """The exception's frames and text, then those of the nearest and of the first that led to it."""
    lines = _indented(failure)
    for earlier in dict.fromkeys(failure.earlier[:1] + failure.earlier[-1:]):
        own = [index for index, frame in enumerate(earlier.frames) if not frame.library]
        start = min(own[-_USER_FRAMES_OF_EARLIER:], default=0)
        where = f", in {text.clean(earlier.process, 60)}" if earlier.process else ""
        lines += [
            f"It came from this one{where}:",
            *_indented(replace(earlier, frames=earlier.frames[start:])),
        ]
    return lines


def _indented(failure: Failure) -> list[str]:
    whole = f"{failure.type}: {failure.text.strip()}".removesuffix(": ")
    lines = [piece for line in whole.split("\n") for piece in textwrap.wrap(line, _LINE_WIDTH)]
    if len(lines) > 2 * _LINES_AT_EACH_END + 1:
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = ["..."]
    return [f"  {line}" for line in (*evidence.frames(failure.frames), *lines)]


def with_exceptions_in_flight(job: JobIndex, verdict: Verdict, waiting: Iterable[int]) -> Verdict:
    """Adds the exceptions that the verdict's ranks are handling, which nothing has printed yet.

    A verdict that some rank holds already comes back as it is, since all ranks must get the same.
    """
    involved = sorted({*verdict.culprits, *waiting})
    handled = {rank: failure for rank in involved if (failure := _in_flight(job.rank(rank)))}
    if not handled or is_blameless(verdict) or _is_held(job, verdict):
        return verdict
    # Exceptions from one place are shown once, although their texts may differ from rank to rank.
    alike = list(text.fold((rank, (each.type, each.frames)) for rank, each in handled.items()).values())
    blocks = [
        [
            f"On {text.ranks(who)}, except, finally or __exit__ code is still running for this exception:",
            *traceback(handled[who[0]]),
        ]
        for who in alike[:_MAX_IN_FLIGHT_SHOWN]
    ]
    if rest := [rank for who in alike[_MAX_IN_FLIGHT_SHOWN:] for rank in who]:
        blocks.append([f"... and for others on {text.ranks(rest)}."])
    advice = [
        "Look at that exception first. Cleanup code cannot count on other ranks to join its collectives."
    ]
    return replace(verdict, message=verdict.message + text.compose("", *blocks, advice))


def _in_flight(rank: RankSnapshot) -> Failure | None:
    """The exception that a thread of this rank is handling, that of a waiting thread if there are several."""
    if rank.left:
        return None
    threads = [call.stack for call in reversed(rank.operations) if call.stack and call.state is State.PENDING]
    if rank.stacks and rank.stacks.taken_at >= rank.changed_at:
        threads += rank.stacks.threads
    return next((thread.handling for thread in threads if thread.handling), None)


def _is_held(job: JobIndex, verdict: Verdict) -> bool:
    """Whether some rank has received this verdict, or has left with it."""
    return any(
        any(view.verdict == verdict for view in rank.groups)
        or (rank.left and rank.left.failure and rank.left.failure.verdict == verdict)
        for rank in job.ranks.values()
    )
