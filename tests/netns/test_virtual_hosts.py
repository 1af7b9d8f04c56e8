"""The virtual hosts end what the test has put on them, and touch nothing else on the machine."""

import os
import signal
import socket
import subprocess
import time

import pytest
from jobs import LIMIT, LONG, until

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
# Its first process ends at once. That leaves `sleep` in a session of its own and nobody's child, like a
# monitor. It outlasts `LIMIT`, so only a signal makes it go in time.
DAEMON = ["setsid", "--fork", "sleep", str(3 * LIMIT)]


def kill_the_host(network):
    network.hosts[0].kill()


def close_the_network(network):
    network.close()


def close_twice_and_kill(network):
    network.close()
    network.close()
    network.hosts[0].kill()


def names_on(host):
    return [process.name() for process in host.processes()]


def enter_and_start_a_daemon(rank, world_size, init_method, host, started):
    host.enter()
    subprocess.run(DAEMON, check=True, timeout=LIMIT)
    started.touch()
    time.sleep(LONG)


@pytest.mark.parametrize("end", [kill_the_host, close_the_network, close_twice_and_kill])
def test_a_bystander_in_the_hosts_namespaces_survives(network, end):
    [host] = network.build(1)
    options = [f"--{kind}={path}" for kind, path in host.namespaces.items()]
    with (
        subprocess.Popen(["nsenter", *options, "cat"], **PIPES) as bystander,
        subprocess.Popen(host.command("cat"), **PIPES) as member,
    ):
        try:
            until(lambda: names_on(host) == ["cat", "cat"])
            end(network)
            assert member.wait(LIMIT) == -signal.SIGKILL
            assert bystander.communicate("neither stopped nor dead", LIMIT)[0] == "neither stopped nor dead"
            assert bystander.returncode == 0
        finally:
            bystander.kill()
            member.kill()


def test_killing_a_host_ends_its_ranks_and_their_daemons_but_no_other_host(network, jobs, tmp_path):
    first, second = network.build(2)
    started = tmp_path / "started"
    ranks = jobs.start(enter_and_start_a_daemon, 1, first, started, timeout=None)
    with subprocess.Popen(second.command("cat"), **PIPES) as neighbour:
        until(started.exists)
        until(lambda: "sleep" in names_on(first) and "cat" in names_on(second))
        first.kill()
        assert [outcome.exit_code for outcome in ranks.wait(LIMIT)] == [-signal.SIGKILL]
        until(lambda: not first.processes())
        assert neighbour.communicate("still here", LIMIT)[0] == "still here"


def test_commands_on_a_host_leave_the_machine_as_it_was(network):
    def machine():
        tables = subprocess.check_output(["nft", "list", "tables"], timeout=LIMIT)
        return socket.gethostname(), socket.if_nameindex(), tables

    before = machine()
    [host] = network.build(1)
    host.block("1")
    assert host.run("hostname") == "node0\n"
    assert host.run("nft", "list", "tables") == "table inet firewall\n"
    assert machine() == before


def test_a_closed_host_runs_no_command(network, tmp_path):
    [host] = network.build(1)
    network.close()
    with pytest.raises(OSError, match="nsenter"):
        host.run("touch", str(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def test_no_command_runs_if_unshare_does_nothing(network, tmp_path, monkeypatch):
    """nsenter is replaced too, so that even a broken check could not configure the machine."""
    scripts = {"unshare": 'while [ "$1" != sh ]; do shift; done; exec "$@"', "nsenter": 'touch "$0.ran"'}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(OSError, match="the machine's own net namespace"):
        network.build(1)
    assert not (tmp_path / "nsenter.ran").exists()
