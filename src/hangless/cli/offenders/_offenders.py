"""The steps of `hangless offenders`, from the paths to the result."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence

from hangless.cli.offenders._blame import assign_blame
from hangless.cli.offenders._input import EventInput
from hangless.cli.offenders._names import is_node_name
from hangless.cli.offenders._result import Offenders, rank_hosts
from hangless.diagnosis._text import clean

_SECONDS_A_DAY = 24 * 3600


def find_offenders(
    paths: Sequence[str], *, days: float | None, min_faults: int, count_unexplained: bool
) -> Offenders:
    """Read the events that the paths lead to, and sum up their faults. Raises CommandError."""
    source = EventInput(paths)
    blame = assign_blame(source.events(), since=time.time() - (days or math.inf) * _SECONDS_A_DAY)
    hardware = rank_hosts(blame.hardware)
    unexplained = rank_hosts(blame.unexplained)

    counts: Counter[str] = Counter()
    for offender in hardware + unexplained if count_unexplained else hardware:
        counts[offender.host] += offender.faults
    wanted = [host for host, count in counts.most_common() if count >= min_faults]
    left_out = [
        f'"{clean(host)}" is left off the list to exclude, since it is not safe as the name of a node'
        for host in wanted
        if not is_node_name(host)
    ]
    return Offenders(
        hardware=hardware,
        unexplained=unexplained,
        exclude=list(filter(is_node_name, wanted)),
        against_no_host=blame.against_no_host,
        events=source.count,
        warnings=left_out + source.warnings,
    )
