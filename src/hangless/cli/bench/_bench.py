"""`hangless bench`: times each operation beside the other backends, then prints the costs."""

from __future__ import annotations

from collections.abc import Sequence

import psutil

from hangless.cli._terminal import CommandError, Table, busy, duration, print_json, print_notice, print_text
from hangless.cli.bench import _jobs, _mpi
from hangless.cli.bench._costs import Cost, measure_costs
from hangless.cli.bench._machine import describe_machine
from hangless.cli.bench._sizes import format_size
from hangless.cli.bench._speed import Effort, Timing, Trial, time_operation
from hangless.cli.bench._workloads import WORKLOADS, Workload

# The column title of each contender, in the order of the columns.
TITLES = _jobs.TITLES | {"mpi": "Open MPI", "memcpy": "memcpy", "empty": "empty call"}
_QUICK = Effort(rounds=3, batch_seconds=0.005)
_THOROUGH = Effort(rounds=21, batch_seconds=0.01, seconds=2)


def run_bench(
    operations: Sequence[str],
    dtypes: Sequence[str],
    rank_counts: Sequence[int],
    sizes: Sequence[int],
    *,
    with_mpi: bool | None,
    quick: bool,
    as_json: bool,
) -> bool:
    """Run the benchmark and print its figures. Return whether every backend's results were right.

    If `with_mpi` is None, Open MPI takes part where it is installed.
    """
    if unknown := [operation for operation in operations if operation not in WORKLOADS]:
        raise CommandError(f"--ops: there is no operation {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    _check_memory(max(rank_counts), max(sizes))
    with_mpi = _should_use_mpi(with_mpi)
    machine = describe_machine()
    effort = _QUICK if quick else _THOROUGH
    if not as_json:
        print_text(f"Medians of up to {effort.rounds} rounds; {machine}")
        print_text("GB/s is bus bandwidth. A ratio is the other's time over that of hangless.")
    timings: list[Timing] = []
    for operation in operations or WORKLOADS:
        for count in rank_counts:
            with busy(f"{operation} on {count} ranks"):
                found = time_operation(Trial(operation, dtypes, sizes, effort, with_mpi), count)
            timings += found
            if not as_json:
                print_timings(found)
    with busy("measuring the costs"):
        costs = measure_costs(1.0, imports=1) if quick else measure_costs(4.0, imports=3)

    if as_json:
        print_json({"machine": machine, "rounds": effort.rounds, "timings": timings, "costs": costs})
    else:
        _show_costs(list(costs.values()))
    for timing in timings:
        for backend in timing.wrong:
            call = f"{timing.operation} of {format_size(timing.bytes)} on {timing.ranks} ranks"
            print_notice(f"{TITLES[backend]} gave a wrong result for {call}")
    return not any(timing.wrong for timing in timings)


def _should_use_mpi(wanted: bool | None) -> bool:
    if wanted is False:
        return False
    is_installed = _mpi.is_installed()
    if wanted and not is_installed:
        raise CommandError('--mpi needs the mpi extra: pip install ".[mpi]" in a clone')
    return is_installed


def _check_memory(ranks: int, size: int) -> None:
    """Refuse a run whose largest tensors would not fit in the free memory."""
    needed = ranks * size * Workload.TENSORS
    free = psutil.virtual_memory().available
    if needed > free:
        raise CommandError(
            f"{format_size(size)} on {ranks} ranks needs {needed / 2**30:.1f} GiB of memory, and "
            f"{free / 2**30:.1f} GiB are free; choose smaller --sizes or fewer --ranks"
        )


def print_timings(timings: Sequence[Timing]) -> None:
    """Print the table of one operation on one number of ranks."""
    others = [name for name in TITLES if any(name in timing.speedup for timing in timings)]
    print_text(f"\n{timings[0].operation} on {timings[0].ranks} ranks", "bold")
    columns = [("dtype", "<8"), ("size", ">8"), ("hangless", ">8"), ("GB/s", ">5")]
    table = Table(*columns, *((TITLES[other], ">15") for other in others))
    for timing in timings:
        bandwidth = timing.bus_bandwidth.get("hangless")
        ours = [duration(timing.seconds["hangless"]), f"{bandwidth / 1e9:.2f}" if bandwidth else "-"]
        size = format_size(timing.bytes) if timing.bytes else "-"
        table.row([timing.dtype or "-", size, *ours, *(_comparison_cell(timing, other) for other in others)])


def _comparison_cell(timing: Timing, other: str) -> str:
    """Another contender's time per call, and its ratio to that of hangless."""
    if other not in timing.speedup:
        return "-"
    ratio = timing.speedup[other]
    decimals = 2 if ratio < 10 else 0
    return f"{duration(timing.seconds[other])} {ratio:5.{decimals}f}x"


def _show_costs(costs: list[Cost]) -> None:
    def amount(value: float, unit: str) -> str:
        if unit == "seconds":
            return duration(value)
        return f"{value / 1e6:.3g} MB" if unit == "bytes" else f"{round(value * 100, 2):g}%"

    print_text("\nCosts", "bold")
    print_text("2 ranks; CPU as a share of one core\n")
    table = Table(("", "<34"), ("measured", ">9"), ("target", ">9"), ("", ""))
    for cost in costs:
        missed = "missed" if cost.value >= cost.target else ""
        table.row(
            [cost.description, amount(cost.value, cost.unit), f"< {amount(cost.target, cost.unit)}", missed]
        )
