"""`hangless bench`: speed beside the other backends, then the costs."""

from __future__ import annotations

from collections.abc import Sequence

import psutil

from hangless.cli._costs import Cost, measure_costs
from hangless.cli._jobs import BACKENDS, TITLES
from hangless.cli._machine import describe_machine
from hangless.cli._sizes import format_size
from hangless.cli._speed import WORKLOADS, Effort, Timing, time_operation
from hangless.cli._terminal import CommandError, Table, busy, complain, duration, say, say_json

_PEERS = [backend for backend in BACKENDS if backend != "hangless"]


def run_bench(rank_counts: Sequence[int], sizes: Sequence[int], *, quick: bool, as_json: bool) -> bool:
    """Returns whether every result was right."""
    _check_memory(max(rank_counts), max(sizes))
    machine, effort = describe_machine(), Effort(3, 0.01) if quick else Effort(21, 0.04)
    timings: list[Timing] = []
    for operation in WORKLOADS:
        table = None if as_json else _begin_table(operation, f"median of {effort.rounds} rounds; {machine}")
        for count in rank_counts:
            with busy(f"{operation} on {count} ranks"):
                timings += time_operation(operation, count, sizes, effort)
            if table:
                for timing in timings[-len(sizes) :]:
                    table.row(_cells(timing))
    with busy("measuring the costs"):
        costs = measure_costs(1.0, imports=1) if quick else measure_costs(4.0, imports=3)

    if as_json:
        say_json({"machine": machine, "rounds": effort.rounds, "timings": timings, "costs": costs})
    else:
        _show_costs(list(costs.values()))
    for timing in timings:
        for backend in timing.wrong:
            call = f"{timing.operation} of {format_size(timing.bytes)} on {timing.ranks} ranks"
            complain(f"{TITLES[backend]} gave a wrong result for {call}")
    return not any(timing.wrong for timing in timings)


def _check_memory(ranks: int, size: int) -> None:
    needed = ranks * size * max(workload.TENSORS for workload in WORKLOADS.values())
    if needed > (free := psutil.virtual_memory().available):
        raise CommandError(
            f"{format_size(size)} on {ranks} ranks needs {needed / 2**30:.1f} GiB of memory, and "
            f"{free / 2**30:.1f} GiB are free; choose smaller --sizes or fewer --ranks"
        )


def _begin_table(operation: str, conditions: str) -> Table:
    say(f"Time per dist.{operation} of float32", "bold")
    say(f"{conditions}\n")
    return Table(
        ("ranks", ">5"),
        ("size", ">9"),
        *((TITLES[backend], ">9") for backend in BACKENDS),
        *((f"{TITLES[peer]} / hangless", ">16") for peer in _PEERS),
    )


def _cells(timing: Timing) -> list[str]:
    return [
        str(timing.ranks),
        format_size(timing.bytes),
        *(duration(timing.seconds[backend]) for backend in BACKENDS),
        *(f"{timing.speedup[peer]:.1f}x" for peer in _PEERS),
    ]


def _show_costs(costs: list[Cost]) -> None:
    def amount(value: float, unit: str) -> str:
        if unit == "seconds":
            return duration(value)
        return f"{value / 1e6:.3g} MB" if unit == "bytes" else f"{round(value * 100, 2):g}%"

    say("\nCosts", "bold")
    say("2 ranks; CPU as a share of one core\n")
    table = Table(("", "<34"), ("measured", ">9"), ("target", ">9"), ("", ""))
    for cost in costs:
        missed = "missed" * (cost.value >= cost.target)
        table.row(
            [cost.description, amount(cost.value, cost.unit), f"< {amount(cost.target, cost.unit)}", missed]
        )
