"""Prints a job's status for people. Similar ranks share a line, so a job of any size fits one screen."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from itertools import groupby

from hangless.cli import _terminal as terminal
from hangless.cli._terminal import duration, print_text
from hangless.cli.status._report import JobStatus, Listing, StackBranch, seconds_in_state
from hangless.cli.status._straggler import MIN_CALLS
from hangless.cli.views._similar_ranks import Activity, SimilarRanks, cluster_ranks, short_name
from hangless.diagnosis import _text as text
from hangless.diagnosis._linked_text import other_jobs
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._wait_graph import WaitGraph

_MAX_CLUSTERS = 8
# Ranks that do anything else are shown in red.
_NORMAL_ACTIVITIES = (Activity.RUNNING, Activity.WAITING, Activity.EXITED)


def clear_screen() -> bool:
    """Clear the screen if the output goes to a terminal that can do so. Return whether it did."""
    has_screen = sys.stdout.isatty() and os.getenv("TERM") != "dumb"
    if has_screen:
        print("\x1b[H\x1b[J", end="", flush=True)
    return has_screen


def print_listing(listing: Listing) -> None:
    print_text(f"{text.plural(len(listing.jobs), 'job')} running. To see one: hangless status JOB\n")
    table = terminal.Table(("Job", "<24"), ("Ranks", ">5"), ("Here", "<12"), ("Pid", ">7"), ("Command", ""))
    for job in listing.jobs:
        pid = str(next(iter(job.pids.values()), ""))
        here = text.ranges(job.pids) or "finished"
        table.row([job.job, str(job.world_size), here, pid, text.clean(job.role or job.command, 60)])


def print_status(status: JobStatus, graph: WaitGraph, command: str) -> None:
    """Print the heading, any verdict, what the ranks are doing, the straggler, and any stacks."""
    hosts = len({rank.host for rank in status.ranks if rank.host})
    heading = f"Job {status.job}, {text.plural(status.world_size, 'rank')}"
    if hosts > 1:
        heading += f" on {hosts} hosts"
    if status.role or command:
        heading += f": {text.clean(status.role or command, 60)}"
    print_text(heading, "bold")
    if status.message:
        print_text()
        terminal.print_verdict(status.message)
    print_text()
    for cluster in cluster_ranks(graph, _MAX_CLUSTERS, status.culprits):
        _print_cluster(graph.job, cluster, with_host=hosts > 1)
    if lines := other_jobs(graph.job.ranks.values()):
        print_text("\n" + "\n".join(lines))
    print_text(f"\n{_describe_straggler(status)}", "bold" if status.straggler else "")
    if status.stacks is not None:
        print_stacks(status.stacks)


def _print_cluster(job: JobIndex, cluster: SimilarRanks, *, with_host: bool) -> None:
    """Print a line for the state of these ranks, and one for their current or last call."""
    who = short_name(cluster.ranks)
    if len(cluster.members) == 1:
        rank = job.rank(cluster.ranks[0])
        if rank.pid:
            host = f" on {text.clean(rank.host, 40)}" if with_host else ""
            who += f" (pid {rank.pid}{host})"
    if cluster.waits:
        style = "yellow"
    elif cluster.activity in _NORMAL_ACTIVITIES:
        style = ""
    else:
        style = "red"
    state = _describe_state(job, cluster)
    print_text(f"{who}: {state}", style, indent=2)
    if cluster.calls:
        line = f" at {cluster.line}" if cluster.line else ""
        label = "in" if cluster.waits else "last call:"
        print_text(f"{label} {cluster.action} ({cluster.place(job)}){line}", indent=6)


def _describe_state(job: JobIndex, cluster: SimilarRanks) -> str:
    """What these ranks are doing, such as "waiting 3 s for rank 2" or "running for up to 5 ms"."""
    state = cluster.activity
    durations = (seconds_in_state(job, member) for member in cluster.members)
    times = [seconds for seconds in durations if seconds is not None]
    if times:
        if not cluster.awaited:  # Otherwise the "for" goes before the awaited ranks.
            state += " for"
        if min(times) < 0.9 * max(times):
            state += " up to"
        state += f" {duration(max(times))}"
    if cluster.awaited:
        state += f" for {cluster.awaited_name}"
    elif cluster.waits:
        state += ", all have arrived"
    graces = {
        grace.reason for rank in cluster.ranks for grace in job.rank(rank).graces if grace.ended_at is None
    }
    if len(graces) == 1 and not cluster.waits:
        state += f", in a grace ({text.clean(graces.pop(), 40)})"
    return state


def _describe_straggler(status: JobStatus) -> str:
    slow = status.straggler
    if slow is None:
        if status.calls_compared < MIN_CALLS:
            return "Straggler: too few collectives to tell."
        return f"Straggler: no rank stands out in the last {status.calls_compared} collectives."
    whom = "1 other rank" if slow.ranks_held_up == 1 else f"each of {slow.ranks_held_up} other ranks"
    return (
        f"Straggler: rank {slow.rank}, last to arrive in {slow.late_calls} of {slow.calls} collectives.\n"
        f"That cost {whom} {duration(slow.cost_seconds)} of the last {duration(slow.window_seconds)} "
        f"({slow.cost_seconds / slow.window_seconds:.0%})."
    )


def print_stacks(branches: list[StackBranch], name: Callable[[list[int]], str] = short_name) -> None:
    """Print the merged stacks. `name` says what a branch's ranks are called."""
    for thread, own in groupby(branches, lambda branch: branch.thread):
        print_text(f"\n{thread}, innermost last:", "bold")
        for branch in own:
            print_text(name(branch.ranks), "bold", indent=2 + 4 * branch.depth)
            print_text("\n".join(branch.frames), indent=4 + 4 * branch.depth)
