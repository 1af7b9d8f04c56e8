"""Calls beside Gloo's while other programs keep every core busy, as data loaders may."""

import os
import subprocess
import sys

from hangless.cli.bench._bench import print_timings
from hangless.cli.bench._machine import describe_machine
from hangless.cli.bench._speed import Effort, Trial, time_operation

SIZES = (8, 2**20, 2**24)
SPIN = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"


def main() -> None:
    print(describe_machine())
    others = [subprocess.Popen([sys.executable, "-S", "-c", SPIN]) for _ in os.sched_getaffinity(0)]
    try:
        for operation in ("all_reduce", "broadcast", "send_recv"):
            for ranks in (2, 4):
                print_timings(time_operation(Trial(operation, ["float32"], SIZES, Effort(11, 0.05)), ranks))
    finally:
        for process in others:
            process.kill()
            process.wait()


if __name__ == "__main__":
    main()
