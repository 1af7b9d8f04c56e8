"""Where monitors listen, and what a job does when a firewall keeps them apart."""

from jobs import until, verdict_of
from spread_jobs import PORTS, SpreadJob


def test_monitors_listen_only_on_the_jobs_interface(network, jobs):
    hosts = network.build(2)
    for index, host in enumerate(hosts):
        host.run("ip", "link", "add", "other0", "up", "type", "bridge")
        host.run("ip", "address", "add", f"203.0.113.{index + 1}/24", "dev", "other0")
    job = SpreadJob(jobs, hosts).await_contact()
    first, last = map(int, PORTS.split("-"))
    monitors = {monitor.pid for monitor in jobs.monitors()}
    for host in hosts:
        [monitor] = monitors.intersection(process.pid for process in host.processes())
        sockets = host.run("ss", "--tcp", "--udp", "--listening", "--numeric", "--processes").splitlines()
        [listener] = [line.split()[4] for line in sockets if f"pid={monitor}," in line]
        address, port = listener.rsplit(":", 1)
        assert address == host.address
        assert first <= int(port) <= last
    assert [outcome.exit_code for outcome in job.finish()] == [0, 0]


def test_behind_a_firewall_the_job_runs_and_a_death_blames_no_innocent(network, jobs):
    first, second = network.build(2)
    for host in (first, second):
        host.block(PORTS)
    job = SpreadJob(jobs, [first, first, second, second])
    until(job.said)
    [warning] = job.said()
    assert "firewall" in warning
    assert all(process.poll() is None for process in job.ranks.processes)

    job.ranks.processes[3].kill()
    verdict_of(job.outcomes([2]), "died", (3,))
    message = verdict_of(job.outcomes([0, 1]), "transport", ())
    assert "cannot be seen" in message
    assert "node1" in message
    assert job.said().count(warning) == 1
