"""`hangless bench faults`: plays each fault against each backend, and prints a table of the outcomes."""

from __future__ import annotations

from collections.abc import Sequence

from hangless.cli._terminal import CommandError, Table, busy, duration, print_json, print_notice, print_text
from hangless.cli.bench._jobs import BACKENDS, TITLES
from hangless.cli.bench._machine import describe_machine
from hangless.cli.demo._faults import CULPRIT, FAULTS, WORLD_SIZE, Fault
from hangless.cli.demo._play import play
from hangless.cli.demo._scoring import Score, is_right, score

_COLUMNS = (
    ("fault", "<16"),
    ("target", ">6"),
    ("hangless", ">13"),
    ("cause", "<11"),
    ("named", "<5"),
    ("Gloo", ">13"),
    ("named", "<5"),
)


def run_faults(names: Sequence[str], timeout: float, *, as_json: bool) -> bool:
    """Play the named faults, or all of them. Return whether every verdict of hangless was the right one."""
    if unknown := [name for name in names if name not in FAULTS]:
        raise CommandError(f"there is no fault named {unknown[0]!r}; choose from {', '.join(FAULTS)}")
    machine = describe_machine()
    table = None
    if not as_json:
        print_text(f"Time from a fault on rank {CULPRIT} to the last waiting rank's exception", "bold")
        print_text(f"{WORLD_SIZE} ranks, timeout {timeout:g} s; {machine}\n")
        table = Table(*_COLUMNS)

    results: dict[Fault, dict[str, Score]] = {}
    for fault in (FAULTS[name] for name in dict.fromkeys(names or FAULTS)):
        scores = {}
        for backend in BACKENDS:
            with busy(f"{fault.name} on {TITLES[backend]}"):
                scores[backend] = score(fault, play(fault, backend, timeout))
        results[fault] = scores
        if table:
            style = "red" if _went_wrong(fault, scores["hangless"]) else ""
            table.row(_cells(fault, scores, timeout), style)

    if as_json:
        rows = [_as_json(fault, scores, timeout) for fault, scores in results.items()]
        print_json({"machine": machine, "ranks": WORLD_SIZE, "timeout": timeout, "faults": rows})
    else:
        _print_footnotes(results, timeout)
    wrong = [fault for fault, scores in results.items() if _went_wrong(fault, scores["hangless"])]
    for fault in wrong:
        print_notice(
            f"{fault.name}: not every waiting rank got the verdict '{fault.cause}' with the right culprit"
        )
    return not wrong


def _went_wrong(fault: Fault, ours: Score) -> bool:
    return ours.outcome != "not played" and not is_right(fault, ours)


def _is_late(fault: Fault, ours: Score, timeout: float) -> bool:
    return ours.seconds is not None and ours.seconds > fault.target(timeout)


def _cells(fault: Fault, scores: dict[str, Score], timeout: float) -> list[str]:
    """One fault's row of the table, in the order of `_COLUMNS`."""

    def took(result: Score) -> str:
        return result.outcome if result.seconds is None else duration(result.seconds)

    def named(result: Score) -> str:
        if result.outcome == "not played" or (result.named and not fault.culprits):
            return "-"
        return "yes" if result.named else "no"

    ours = scores["hangless"]
    gloo = scores["gloo"]
    late = "* " if _is_late(fault, ours, timeout) else ""
    target = duration(fault.target(timeout))
    return [fault.name, target, late + took(ours), ours.cause or "-", named(ours), took(gloo), named(gloo)]


def _print_footnotes(results: dict[Fault, dict[str, Score]], timeout: float) -> None:
    print_text(
        "\nnamed: every waiting rank's exception gives the culprit's rank. A peer's address does not count."
    )
    if any(_is_late(fault, scores["hangless"], timeout) for fault, scores in results.items()):
        print_text("*: later than the target.")
    for fault, scores in results.items():
        for backend, result in scores.items():
            if result.reason:
                print_text(f"{fault.name} on {TITLES[backend]}: {result.reason}.")


def _as_json(fault: Fault, scores: dict[str, Score], timeout: float) -> dict[str, object]:
    return {
        "name": fault.name,
        "expected_cause": fault.cause,
        "expected_culprits": fault.culprits,
        "target_seconds": fault.target(timeout),
        "backends": scores,
    }
