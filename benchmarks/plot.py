"""Plots the bus bandwidth in the output of `hangless bench --json`, and prints the ratios as Markdown."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hangless.cli._terminal import duration
from hangless.cli.bench._bench import TITLES
from hangless.cli.bench._sizes import format_size

LINES = {
    "hangless": {"color": "#0b62d6", "marker": "o", "linewidth": 2},
    "mpi": {"color": "#e07b00", "marker": "s"},
    "gloo": {"color": "#3a8f3a", "marker": "^"},
    "memcpy": {"color": "gray", "linestyle": ":"},
}
SMALLEST_PLOTTED = 4096


def distinct(timings: list[dict[str, Any]], field: str) -> list[Any]:
    return list(dict.fromkeys(timing[field] for timing in timings))


def having(timings: list[dict[str, Any]], **fields: object) -> list[dict[str, Any]]:
    return [timing for timing in timings if fields.items() <= timing.items()]


def plot(timings: list[dict[str, Any]], path: Path) -> None:
    timings = [timing for timing in having(timings, dtype="float32") if timing["bytes"] >= SMALLEST_PLOTTED]
    operations, counts = distinct(timings, "operation"), distinct(timings, "ranks")
    figure = Figure(figsize=(2.3 * len(operations), 2.8 * len(counts)), layout="constrained")
    grid = figure.subplots(len(counts), len(operations), sharex=True, sharey=True, squeeze=False)
    for row, count in zip(grid, counts, strict=True):
        row[0].set_ylabel(f"{count} ranks, GB/s")
        for axes, operation in zip(row, operations, strict=True):
            found = having(timings, operation=operation, ranks=count)
            sizes = distinct(found, "bytes")
            for name in (name for name in LINES if name in found[0]["bus_bandwidth"]):
                speeds = [timing["bus_bandwidth"][name] / 1e9 for timing in found]
                axes.loglog(sizes, speeds, label=TITLES[name], markersize=3, **LINES[name])
            axes.set_title(operation)
            axes.set_xticks(sizes, [format_size(size) for size in sizes], rotation=60, fontsize=8)
            axes.minorticks_off()
            axes.grid(alpha=0.25)
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=len(LINES))
    figure.savefig(path, dpi=90)


def cell(timing: dict[str, Any]) -> str:
    ratios = (timing["speedup"][peer] for peer in ("gloo", "mpi") if peer in timing["speedup"])
    shown = " / ".join(f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.2f}" for ratio in ratios)
    return f"{duration(timing['seconds']['hangless']).replace('us', 'µs')}<br>{shown}"


def print_tables(timings: list[dict[str, Any]]) -> None:
    sizes = distinct(having(timings, operation=timings[0]["operation"]), "bytes")
    for dtype in filter(None, distinct(timings, "dtype")):
        print(f"\n| {dtype} | Ranks | {' | '.join(map(format_size, sizes))} |\n{'|---' * (len(sizes) + 2)}|")
        for operation in distinct(timings, "operation"):
            for count in distinct(timings, "ranks"):
                found = having(timings, operation=operation, ranks=count)
                if cells := [cell(timing) for timing in found if timing["dtype"] in (dtype, None)]:
                    print(f"| `{operation}` | {count} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    timings = json.loads(arguments.json.read_text())["timings"]
    plot(timings, arguments.image)
    print_tables(timings)


if __name__ == "__main__":
    main()
