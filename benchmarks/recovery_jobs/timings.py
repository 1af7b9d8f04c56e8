"""The times that `timed_loop.py` takes and `snapshots.py` reads, and which of them count as steady."""

import itertools
from typing import NamedTuple

# The first snapshot into each of a rank's two slots maps its pages, and in a new job also allocates them.
FIRST_SNAPSHOTS = 2
# The launcher's fork server has done its imports by then.
SETTLING_SECONDS = 10


class Lap(NamedTuple):
    """One turn of a loop: the iterator's `next`, and then the step."""

    in_next: float
    in_step: float
    has_snapshot: bool
    launcher_cpu: float  # The seconds that the launcher has used during the lap.

    @property
    def seconds(self) -> float:
        return self.in_next + self.in_step


def steady_laps(laps: list[Lap]) -> list[Lap]:
    """Whole intervals that each end with a snapshot.

    The long intervals that pay for the first snapshots are left out, since they would lower the share.
    """
    elapsed = list(itertools.accumulate(lap.seconds for lap in laps))
    snapshots = [index for index, lap in enumerate(laps) if lap.has_snapshot][FIRST_SNAPSHOTS:]
    settled = [index for index in snapshots if elapsed[index] > SETTLING_SECONDS]
    return laps[settled[0] + 1 : settled[-1] + 1] if settled else []
