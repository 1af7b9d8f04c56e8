"""Verdicts across hosts, and what becomes of them when links, monitors and hosts are lost."""

import math
import signal
import time

import psutil
import pytest
from waiting import until

from hangless.monitor.cluster._stack_prefetch import MIN_WIDE_JOB_RANKS
from hangless.record import _layout as layout
from hangless.record import _run_folder
from hangless.record._report import read_report


def test_a_remote_death_is_named_and_each_host_prints_it_once(start):
    job = start("aabbcc")
    job.do([0, 1, 2, 3, 5], "call")
    job.ranks[4].process.kill()
    message = job.verdict([0, 1, 2, 3, 5], "died", (4,))
    assert "on c) died of SIGKILL" in message
    assert f"{job.folders['a']}/report.json   (on a;" in message
    job.do([0, 1, 2, 3, 5], "leave")
    until(lambda: not job.monitors())
    assert [job.output(host).count("rank 4 died") for host in "abc"] == [1, 1, 1]


def test_a_verdict_says_how_far_any_member_got(start):
    job = start("abc")
    job.do([0, 1, 2], "call")
    job.do([1], "finish")
    job.ranks[2].process.kill()
    assert job.ranks[0].wait_for("Fail")["completed"] == 1


def test_an_absent_rank_on_another_host_is_shown_with_its_stack(start):
    job = start("abc")
    job.do([0, 1], "call", timeout=1)
    assert "train.py:102 in load" in job.verdict([0, 1], "absent", (2,))


def test_a_rank_that_is_on_no_host_has_not_arrived(start):
    job = start("abb", absent=[2])
    job.do([0, 1], "call", timeout=1)
    job.verdict([0, 1], "absent", (2,))


def test_a_deadlock_across_hosts_is_proven(start):
    job = start("abc")
    job.do([0, 1, 2], "join", group="other", members=[0, 1, 2])
    job.do([0, 1], "call")
    job.do([2], "call", group="other")
    assert "No other thread" in job.verdict([0, 1, 2], "deadlock", (2,))


def test_in_a_wide_job_stacks_are_taken_before_the_coordinator_asks(start):
    job = start("abc" + "c" * MIN_WIDE_JOB_RANKS, absent=range(3, MIN_WIDE_JOB_RANKS + 3))
    job.do([0, 1, 2], "join", group="part", members=[0, 1, 2])
    job.do([0, 1], "call", group="part", timeout=4)
    assert "train.py:102 in load" in job.verdict([0, 1], "absent", (2,))
    assert [len(job.ranks[rank].all("Inspect")) for rank in (0, 1)] == [1, 1]
    snapshot = read_report(until(lambda: next(job.folders["a"].glob("report.json"), None))).snapshot
    timed_out_at = min(rank.operations[-1].issued_at for rank in snapshot.ranks[:2]) + 4
    assert all(rank.stacks.taken_at < timed_out_at for rank in snapshot.ranks)


def test_a_verdict_outlives_the_coordinators_host_if_that_ends_as_soon_as_it_has_it(start):
    job = start("abc").settle()
    job.proxy.delay = 0.05
    job.do([1, 2], "call")
    job.ranks[0].do("call", kind=layout.BROADCAST)
    job.ranks[0].wait_for("Fail")
    job.cut("a", "bc")  # What its monitor has yet to send is lost, as with a container.
    job.verdict([0, 1, 2], "mismatch", (0,))


@pytest.mark.parametrize("lost", "ac")
def test_no_single_host_is_needed_for_a_verdict(start, lost):
    job = start("abc", 2.0).settle()
    others = [rank for rank in job.ranks if rank not in job.members[lost]]
    job.kill(lost)
    job.do(others, "call")
    assert f"on {lost} cannot be reached" in job.verdict(others, "unreachable", job.members[lost])
    job.do(others, "leave")
    until(lambda: not job.monitors())


def test_each_side_of_a_partition_names_the_other(start):
    job = start("abcd", 2.0).settle()
    job.cut("ab", "cd")
    job.do(job.ranks, "call")
    job.verdict([0, 1], "unreachable", (2, 3))
    job.verdict([2, 3], "unreachable", (0, 1))


def test_a_short_outage_is_no_alarm_and_loses_no_news(start):
    job = start("abc", 8.0).settle()
    job.cut("a", "b", "c")
    job.do([0, 1], "call")
    job.ranks[2].process.kill()

    def verdict_may_be_late():
        job.do([0], "ask")
        return job.ranks[0].all("Heard")[-1].get("excusing")

    until(verdict_may_be_late)
    job.cut()
    job.verdict([0, 1], "died", (2,))
    assert not job.events("Log")


def test_time_while_all_were_suspended_is_no_silence(start):
    job = start("ab", 2.0).settle()
    job.do([0], "call")
    first, second = (psutil.Process(rank.process.pid) for rank in job.ranks.values())
    processes = [second, *job.monitors("b"), first, *job.monitors("a")]
    for process in processes:
        process.suspend()
    time.sleep(3)
    for process in reversed(processes):  # The coordinator first, so that it looks before it is answered.
        process.resume()
        time.sleep(0.1)
    job.do([1], "call", kind=layout.BROADCAST)
    job.verdict([0, 1], "mismatch", ())


@pytest.mark.parametrize("host", "ab")
def test_a_restarted_monitor_takes_its_place_again(start, host):
    job = start("aabb", 5.0).settle()
    [monitor] = job.monitors(host)
    monitor.kill()
    until(lambda: "has been started again" in job.output(host))
    job.do([0, 1, 2], "call")
    job.ranks[3].process.kill()
    job.verdict([0, 1, 2], "died", (3,))


@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_behind_a_firewall_there_is_one_warning_and_each_host_diagnoses_its_own(start, limit):
    job = start("aabb", limit, cut="ab")
    job.do([0, 1, 2], "call")
    assert "the monitor on b (127.0.0.1 port" in job.ranks[0].wait_for("Log")["text"]
    assert not job.events("Fail")
    job.ranks[3].process.kill()
    job.verdict([2], "died", (3,))
    job.do([0, 1], "finish")
    job.do([0, 1, 2], "leave")
    until(lambda: not job.monitors())
    assert len(job.events("Log")) == 1
    assert not job.output("a")


def test_a_host_with_no_port_still_gets_verdicts_by_calling_the_others(start):
    job = start("ab", 2.0, without_port="b")
    job.do([1], "call")
    job.ranks[0].process.kill()
    job.verdict([1], "died", (0,))


@pytest.mark.parametrize("finished", "ac")
def test_ranks_that_exited_are_never_called_unreachable(start, finished):
    job = start("abcd", 2.0).settle()
    [rank] = job.members[finished]
    job.do([1, 3, rank], "join", group="rest", members=[1, 3, rank])
    job.do([rank], "leave")
    job.ranks[rank].readers[1].join(30)
    assert not job.ranks[rank].readers[1].is_alive(), "the monitor holds the launcher's pipe"
    assert job.monitors(finished)
    job.await_heartbeats()
    job.kill(finished)
    job.kill("a")
    job.do([1, 3], "call", group="rest")
    assert "after 0 operations" in job.verdict([1, 3], "exited", (rank,))


def test_a_clean_job_leaves_no_monitor_no_file_and_no_word(start):
    job = start("aabc")
    for rank in (2, 0, 1, 3):
        job.do([rank], "leave")
    until(lambda: not job.monitors())
    assert not any(folder.exists() or job.output(host) for host, folder in job.folders.items())


def test_a_host_that_is_lost_at_the_end_is_not_blamed_or_waited_for_for_ever(start):
    job = start("ab", 1.0).settle()
    job.kill("b")
    job.do([0], "leave")
    until(lambda: not job.monitors())
    assert job.output("a").count("Report:") == 1  # That of settling.


@pytest.mark.parametrize("under_run", [False, True])
def test_a_post_mortem_is_left_to_the_launcher_if_there_is_one(start, tmp_path, monkeypatch, under_run):
    if under_run:
        monkeypatch.setenv(_run_folder.VARIABLE, str(tmp_path))
    job = start("ab", 2.0)
    job.await_heartbeats()
    job.ranks[1].process.send_signal(signal.SIGUSR1)
    job.ranks[0].wait_for("Gone")
    job.ranks[0].process.terminate()
    until(lambda: not job.monitors())
    job.ranks[0].readers[1].join(30)
    assert read_report(job.folders["a"] / "report.json").verdict.culprits == (1,)
    assert job.output("a").count("rank 1 died") == (0 if under_run else 1)


def test_healthy_traffic_is_only_heartbeats_from_the_first_host(start):
    job = start("abc", 10.0).settle()

    def bytes_a_second():
        began = time.monotonic()
        before = job.proxy.bytes
        time.sleep(2.5)
        return (job.proxy.bytes - before) / (time.monotonic() - began)

    def processor_seconds():
        return sum(sum(monitor.cpu_times()[:2]) for monitor in job.monitors())

    before = processor_seconds()
    idle = bytes_a_second()
    job.do(job.ranks, "work")
    assert bytes_a_second() < 2 * idle < 4000
    assert all("a" in pair for pair in job.proxy.connections)
    assert processor_seconds() - before < 0.5


def test_only_a_job_on_several_hosts_loads_zeromq_and_listens(start):
    job = start("ab", 2.0).settle()
    [monitor] = job.monitors("b")
    listening = [c.laddr for c in monitor.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", job.ports["b"])]
    assert any("zmq" in mapped.path for mapped in monitor.memory_maps())

    alone = start("aa")
    [monitor] = alone.monitors()
    assert not monitor.net_connections()
    assert not any("zmq" in mapped.path for mapped in monitor.memory_maps())
