"""Host names as Slurm knows them. sbatch refuses a whole job over one name that it does not know."""

from __future__ import annotations

import functools
import re

# To sbatch, a comma or a space parts two names, brackets make a range, and a slash makes the name of a file.
_SAFE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,253}")


def is_node_name(name: str) -> bool:
    """Whether the name can stand in a list of nodes, and on a shell's command line."""
    return bool(_SAFE.fullmatch(name))


@functools.lru_cache(maxsize=2**16)  # It also lets the verdicts on one host share one string.
def short_name(host: str) -> str:
    """The name without its domain. An IP address stays whole, and so does what is no host's name."""
    first = host.partition(".")[0]
    return first if is_node_name(host) and not first.isdigit() else host
