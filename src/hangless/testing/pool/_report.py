"""Decides what a step's statuses add up to, and words it. No I/O."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hangless.diagnosis._text import signal_name
from hangless.testing._messages import Kind, Plant, Result, Status, Step

_SEVERITY = {"failed": 0, "xfailed": 1, "skipped": 2}


@dataclass(frozen=True)
class Report:
    kind: Kind
    headline: str = ""  # For a skip, the reason.
    body: str = ""
    roll_call: str = ""  # A line for each rank.
    lead: Result | None = None  # The result that decided, unless a hang or a crash did.

    def __str__(self) -> str:
        return "\n\n".join(part.strip("\n") for part in (self.headline, self.body, self.roll_call) if part)


def judge(step: Step) -> Report:
    if step.all_are("passed"):
        return (
            Report("failed", "\n".join(map(_never_fired, step.unfired))) if step.unfired else Report("passed")
        )
    if not step.statuses:
        return Report("failed", "no rank survived the planted faults", roll_call=_roll_call(step))
    if step.timeout is not None:
        return _hang(step)
    # A peer's error may come before the news of the death that caused it, so a death always leads.
    if crashed := [status for status in step.statuses if status.exit_code is not None]:
        return _crash(step, crashed)
    results = [
        (status, result)
        for status in sorted(step.statuses, key=lambda status: status.trouble_time or 0)
        if (result := status.best_result) and result.kind != "passed"
    ]
    # A verdict is about another rank's doing, so any rank's own ending explains more.
    status, lead = min(results, key=lambda pair: (_is_victim(pair[1], results), _SEVERITY[pair[1].kind]))
    if lead.kind != "failed":
        return Report(lead.kind, lead.summary, lead.text, lead=lead)
    headline = f"rank {status.rank} of {len(step.everyone)} failed: {lead.summary}"
    return Report("failed", headline, lead.text, _roll_call(step), lead)


def _never_fired(plant: Plant) -> str:
    return (
        f"the planted fault {plant.fault!r} never fired, so nothing had to recover from it: "
        f"rank {plant.rank} did not reach operation {plant.operation} on group {plant.group_label}, "
        "or did not call plant()"
    )


def _is_victim(result: Result, results: list[tuple[Status, Result]]) -> bool:
    return bool(result.verdict) and any(other.kind == "failed" and not other.verdict for _, other in results)


def _verdict(step: Step) -> str:
    results = (status.best_result for status in step.statuses)
    return next((f"{result.verdict}\n\n" for result in results if result and result.verdict), "")


def _stacks(statuses: list[Status]) -> str:
    stacks = _merge(statuses, lambda status: status.stack.text if status.stack else "")
    return "".join(f"Stack of {who}:\n{text}\n" for who, text in stacks if text)


def _hang(step: Step) -> Report:
    headline = f"timed out after {step.timeout:g} s"
    return Report("failed", headline, _verdict(step) + _stacks(step.statuses), _roll_call(step))


def _crash(step: Step, crashed: list[Status]) -> Report:
    first = min(crashed, key=lambda status: status.trouble_time or 0)
    headline = f"rank {first.rank} of {len(step.everyone)} {_describe(first)}"
    return Report("failed", headline, _verdict(step) + _stacks(crashed), _roll_call(step))


def _roll_call(step: Step) -> str:
    return "\n".join(f"{who}: {text}" for who, text in _merge(step.everyone, _describe))


def _describe(status: Status) -> str:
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
    return f"still at {status.stack.place}" if status.stack and status.stack.place else "did not answer"


def _merge(statuses: Iterable[Status], text_of: Callable[[Status], str]) -> list[tuple[str, str]]:
    ranks = defaultdict(list)
    for status in statuses:
        ranks[text_of(status)].append(status.rank)
    return [(_name(alike), text) for text, alike in ranks.items()]


def _name(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0-1, 3"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def prefixed_output(step: Step) -> str:
    return "".join(
        f"[rank {status.rank}] {line}\n" for status in step.everyone for line in status.output.splitlines()
    )
