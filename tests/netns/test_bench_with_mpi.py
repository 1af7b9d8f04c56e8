"""On a host of its own, since Open MPI's launcher listens on every interface."""

import json
import os
import signal
import subprocess
import sys

from jobs import LIMIT, until

OPTIONS = ["bench", "--mpi", "--ranks", "2"]
BENCH = [sys.executable, "-m", "hangless", *OPTIONS]
# The costs do not involve MPI, and tests/cli/test_bench_command.py measures them.
WITHOUT_COSTS = """
from hangless.cli._app import main
from hangless.cli.bench import _bench
_bench.measure_costs = lambda seconds, imports: {}
main()
"""


def test_open_mpi_takes_turns_wherever_it_has_the_dtype(network):
    [host] = network.build(1)
    words = ["--quick", "--json", "--ops", "reduce_scatter", "send_recv", "--sizes", "64KiB"]
    command = host.command(sys.executable, "-c", WITHOUT_COSTS, *OPTIONS, *words)
    timings = json.loads(subprocess.check_output(command, timeout=110))["timings"]
    assert [(t["operation"], t["dtype"], "mpi" in t["speedup"], t["wrong"]) for t in timings] == [
        ("reduce_scatter", "float32", True, []),
        ("reduce_scatter", "bfloat16", False, []),
        ("send_recv", "float32", True, []),
        ("send_recv", "bfloat16", True, []),
    ]


def test_ending_the_command_leaves_no_rank_and_no_file(network, tmp_path):
    [host] = network.build(1)
    with subprocess.Popen(host.command(*BENCH), env=os.environ | {"TMPDIR": str(tmp_path)}) as command:
        try:
            until(lambda: any(tmp_path.glob("*/*/rank-1.ledger")))
            command.terminate()
            assert command.wait(LIMIT) == 128 + signal.SIGTERM
        finally:
            command.kill()
    assert host.processes() == []
    assert list(tmp_path.glob("hangless*")) == []
