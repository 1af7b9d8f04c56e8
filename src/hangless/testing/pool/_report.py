"""Turns what happened on the ranks in one step into one outcome and its message. It does no I/O."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hangless.diagnosis._text import signal_name
from hangless.testing._messages import Kind, PlantedFault, RankStatus, Result, Step

# Where ranks differ, the result with the lowest number decides.
_SEVERITY = {"failed": 0, "xfailed": 1, "skipped": 2}


@dataclass(frozen=True)
class Report:
    """The outcome of a step on all ranks together, and the text that explains it."""

    kind: Kind
    headline: str = ""  # For a skip, the reason.
    body: str = ""
    rank_summary: str = ""  # A line for each rank.
    deciding_result: Result | None = None  # The result that decided, unless a hang or a crash did.

    def __str__(self) -> str:
        return "\n\n".join(part.strip("\n") for part in (self.headline, self.body, self.rank_summary) if part)


def report_of(step: Step) -> Report:
    """Decide the step's outcome: by a timeout if there was one, else by a crash, else by the results."""
    if step.all_are("passed"):
        if step.unfired:
            return Report("failed", "\n".join(map(_never_fired, step.unfired)))
        return Report("passed")
    if not step.statuses:
        return Report("failed", "no rank survived the planted faults", rank_summary=_rank_summary(step))
    if step.timeout is not None:
        return _timeout_report(step)
    # A peer's error may come before the exit code of the rank that caused it, so a crash always decides.
    if crashed := [status for status in step.statuses if status.exit_code is not None]:
        return _crash_report(step, crashed)
    results = [
        (status, result)
        for status in sorted(step.statuses, key=lambda status: status.trouble_time or 0)
        if (result := status.best_result) and result.kind != "passed"
    ]
    # A verdict is about another rank's doing, so any rank's own error explains more. The earliest wins a tie.
    status, result = min(results, key=lambda pair: (_is_victim(pair[1], results), _SEVERITY[pair[1].kind]))
    if result.kind != "failed":
        return Report(result.kind, result.summary, result.text, deciding_result=result)
    headline = f"rank {status.rank} of {len(step.all_statuses)} failed: {result.summary}"
    return Report("failed", headline, result.text, _rank_summary(step), result)


def _never_fired(plant: PlantedFault) -> str:
    return (
        f"the planted fault {plant.fault!r} never fired, so nothing had to recover from it: "
        f"rank {plant.rank} did not reach operation {plant.operation} on group {plant.group_label}, "
        "or did not call plant()"
    )


def _is_victim(result: Result, results: list[tuple[RankStatus, Result]]) -> bool:
    """Whether this rank only got a verdict, while another failed with an error of its own."""
    return bool(result.verdict) and any(other.kind == "failed" and not other.verdict for _, other in results)


def _verdict_text(step: Step) -> str:
    """The first verdict that any rank got, as a paragraph, or nothing."""
    results = (status.best_result for status in step.statuses)
    return next((f"{result.verdict}\n\n" for result in results if result and result.verdict), "")


def _stacks_text(statuses: list[RankStatus]) -> str:
    stacks = _group_by_text(statuses, lambda status: status.stack.text if status.stack else "")
    return "".join(f"Stack of {who}:\n{text}\n" for who, text in stacks if text)


def _timeout_report(step: Step) -> Report:
    headline = f"timed out after {step.timeout:g} s"
    return Report("failed", headline, _verdict_text(step) + _stacks_text(step.statuses), _rank_summary(step))


def _crash_report(step: Step, crashed: list[RankStatus]) -> Report:
    first = min(crashed, key=lambda status: status.trouble_time or 0)
    headline = f"rank {first.rank} of {len(step.all_statuses)} {_describe(first)}"
    return Report("failed", headline, _verdict_text(step) + _stacks_text(crashed), _rank_summary(step))


def _rank_summary(step: Step) -> str:
    return "\n".join(f"{who}: {text}" for who, text in _group_by_text(step.all_statuses, _describe))


def _describe(status: RankStatus) -> str:
    """What became of one rank, as the end of a sentence that begins with the rank."""
    if status.lost_to:
        return f"lost to the planted fault {status.lost_to.fault!r}"
    if status.exit_code is not None:
        if status.exit_code >= 0:
            return f"exited with code {status.exit_code}"
        return f"was killed by {signal_name(-status.exit_code)}"
    result = status.best_result
    if result and result.kind != "passed":
        return result.summary if result.kind == "failed" else f"{result.kind}: {result.summary}"
    if result:
        return "finished"
    return f"still at {status.stack.location}" if status.stack and status.stack.location else "did not answer"


def _group_by_text(
    statuses: Iterable[RankStatus], text_of: Callable[[RankStatus], str]
) -> list[tuple[str, str]]:
    """Pairs of ranks and their text, so that ranks with the same text are shown once."""
    ranks = defaultdict(list)
    for status in statuses:
        ranks[text_of(status)].append(status.rank)
    return [(_format_ranks(same_ranks), text) for text, same_ranks in ranks.items()]


def _format_ranks(ranks: Iterable[int]) -> str:
    """Name the ranks, as in "rank 2" or "ranks 0-1, 3"."""
    ordered = sorted(ranks)
    # Consecutive ranks have the same distance from their index.
    consecutive = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in consecutive]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def prefixed_output(step: Step) -> str:
    """What the ranks printed in this step, with `[rank 1]` and so on before each line."""
    return "".join(
        f"[rank {status.rank}] {line}\n"
        for status in step.all_statuses
        for line in status.output.splitlines()
    )
