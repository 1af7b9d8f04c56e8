"""Jobs on hosts that resolve their own names to 127.0.1.1, as Debian's do."""

import os
import socket

import pytest
import torch.distributed as dist
from jobs import all_reduce, die, verdict_of
from namespaces import use_hosts_file


def on_debian(rank, world_size, file_store, hosts, how, folder):
    host = hosts[rank]
    host.enter()
    lines = [f"{'127.0.1.1' if other is host else other.address} {other.name}\n" for other in hosts]
    (folder / host.name).write_text("127.0.0.1 localhost\n" + "".join(lines))
    use_hosts_file(folder / host.name)
    assert socket.gethostbyname(host.name) == "127.0.1.1"
    del os.environ["GLOO_SOCKET_IFNAME"]
    if how == "env":
        os.environ.update(MASTER_ADDR="node0", MASTER_PORT="29500")
    if how == "file":
        os.environ["NCCL_SOCKET_IFNAME"] = "^docker"
    init_method = {"env": "env://", "tcp": "tcp://node0:29500", "file": file_store}[how]
    dist.init_process_group("hangless", init_method, world_size=world_size, rank=rank)
    all_reduce()
    dist.barrier()
    if rank == 0:
        die()
    all_reduce()


@pytest.mark.parametrize("how", ["env", "tcp", "file"])
def test_gloo_and_the_monitors_reach_the_first_host(network, jobs, tmp_path, how):
    hosts = network.build(2)
    for host in hosts:  # It comes after the job's interface, but the default route leads through it.
        host.run("ip", "link", "add", "docker0", "up", "type", "veth", "peer", "name", "docker1")
        host.run("ip", "link", "set", "docker1", "up")
        host.run("ip", "address", "add", "203.0.113.1/24", "dev", "docker0")
        host.run("ip", "route", "add", "default", "dev", "docker0")
    outcomes = jobs.run(on_debian, 2, hosts, how, tmp_path, timeout=None, ranks=[1])
    assert "died of SIGKILL" in verdict_of(outcomes, "died", (0,))
