"""Jobs whose ranks are spread over virtual hosts, and reduce without pause until something happens."""

import os
import re
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from jobs import LIMIT, LONG, until
from namespaces import become_pid_1
from virtual_hosts import INTERFACE

import hangless
from hangless.testing.processes._launch import preload

PORTS = "29600-29699"
STORE_PORT = 29500
UNREACHABLE_AFTER = 2.5
# Of the messages that a connection between monitors carries, the first few are only its handshake.
_PAST_THE_HANDSHAKE = 6


def _on_its_host(rank, world_size, _, placement, scenario, flags, pid_1):
    host = placement[rank]
    host.enter()
    if rank == pid_1:
        become_pid_1()
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    os.environ["HANGLESS_DIR"] += f"/{host.name}"
    store = f"tcp://{placement[0].address}:{STORE_PORT}"
    backend = "gloo" if os.environ.get("HANGLESS_WATCH") else "hangless"
    dist.init_process_group(backend, store, timedelta(seconds=LONG), world_size, rank)
    dist.barrier()
    (flags / f"{rank} runs").touch()
    result = scenario(rank, flags)
    dist.destroy_process_group()
    return result


def reduce_until_told(rank, flags):
    """Returns the error that ended the steps, or None if the test asked for their end."""
    size = dist.get_world_size()
    try:
        while True:
            votes = torch.tensor([rank + 1, (flags / "finish").exists()])
            dist.all_reduce(votes)
            assert votes[0] == size * (size + 1) // 2
            if votes[1]:
                return None
            time.sleep(0.01)
    except hangless.CollectiveError as error:
        return error


class SpreadJob:
    def __init__(self, jobs, placement, scenario=reduce_until_told, pid_1=None, **settings):
        """`placement` has the host of each rank. The rank `pid_1` is the first process of a container."""
        self._jobs, self.flags = jobs, jobs.folder.parent / "flags"
        self.flags.mkdir()
        self._hosts = list(dict.fromkeys(placement))
        settings = {"ports": PORTS, "unreachable_after": UNREACHABLE_AFTER, **settings}
        preload("hangless.c10d._api", scenario.__module__)
        self.ranks = jobs.start(
            _on_its_host, len(placement), placement, scenario, self.flags, pid_1, timeout=None, **settings
        )
        until(self._all_run)

    def _all_run(self):
        for rank, process in enumerate(self.ranks.processes):
            assert process.poll() is None, self.ranks.output(rank)
        return len(list(self.flags.glob("* runs"))) == len(self.ranks.pids)

    def await_contact(self):
        await_contact(self._hosts)
        return self

    def finish(self):
        (self.flags / "finish").touch()
        return self.outcomes()

    def outcomes(self, ranks=None):
        return self.ranks.wait(LIMIT, ranks)

    def said(self):
        """The lines of hangless so far. Torch adds its own, since these hosts have no name service."""
        return [line for line in self._jobs.output_so_far().splitlines() if "hangless" in line]


def await_contact(hosts, ports=PORTS):
    """Until every host's monitor has heard from another; before that, silence proves nothing."""
    for host in hosts:
        until(lambda host=host: _most_messages(host, ports) >= _PAST_THE_HANDSHAKE)


def await_heartbeats(host):
    """Until the coordinator has told this host again which others it has heard."""
    before = _most_messages(host, PORTS)
    until(lambda: _most_messages(host, PORTS) >= before + _PAST_THE_HANDSHAKE)


def _most_messages(host, ports):
    first, last = ports.split("-")
    ends = " or ".join(f"( {end} >= :{first} and {end} <= :{last} )" for end in ("sport", "dport"))
    details = host.run("ss", "--tcp", "--info", "--numeric", "state", "established", ends)
    return max(map(int, re.findall(r"data_segs_in:(\d+)", details)), default=0)
