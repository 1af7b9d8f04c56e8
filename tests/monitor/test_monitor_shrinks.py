"""One arbiter, on the group's first host, decides a shrink for all hosts."""

import pytest
from waiting import until


def answers(job, ranks):
    return [job.ranks[rank].wait_for("Admitted", "LeftOut", "NoArbiter") for rank in ranks]


def admitted(job, ranks):
    """Checks that exactly these ranks were admitted, and that each was told the same."""
    received = answers(job, ranks)
    for answer in received:
        assert [(peer["rank"], peer["store_port"]) for peer in answer["peers"]] == [
            (r, 1000 + r) for r in ranks
        ]
        assert (answer["job"], answer["secret"]) == (received[0]["job"], received[0]["secret"])
    return received


def test_survivors_on_several_hosts_get_no_memory(start):
    job = start("aabbc")
    job.ranks[3].process.kill()
    job.do([0, 1, 2, 4], "shrink")
    received = admitted(job, [0, 1, 2, 4])
    assert not any(answer["memory"] for answer in received)
    assert [bool(peer["pid"]) for peer in received[2]["peers"]] == [False, False, True, False]


def test_the_arbiter_outlives_its_ranks_and_survivors_on_one_host_share_memory(start):
    job = start("abb", 2.0).settle()
    job.ranks[0].process.kill()
    job.ranks[0].readers[1].join(30)
    job.do([1, 2], "shrink")
    first, second = admitted(job, [1, 2])
    assert first["memory"] == second["memory"] != []


@pytest.mark.parametrize("members", [[3, 1, 0], [1, 2, 3], [1, 2]], ids=str)
def test_the_arbiter_need_not_be_the_coordinator(start, members):
    job = start("abbc")
    job.do(members, "join", group="part", members=members)
    job.ranks[members[-1]].process.kill()
    job.do(members[:-1], "shrink", group="part")
    admitted(job, members[:-1])


def test_a_lost_host_is_left_out(start):
    job = start("abc", 2.0).settle()
    job.kill("b")
    job.do([0, 2], "shrink")
    admitted(job, [0, 2])


def test_only_the_arbiters_side_of_a_partition_goes_on(start):
    job = start("abcd", 2.0).settle()
    job.cut("ab", "cd")
    job.do(job.ranks, "shrink")
    admitted(job, [0, 1])
    assert [(answer["type"], answer["host"]) for answer in answers(job, [2, 3])] == [("NoArbiter", "a")] * 2
    job.cut()
    job.ranks[2].events.remove(job.ranks[2].wait_for("NoArbiter"))
    job.do([2], "shrink")
    late = job.ranks[2].wait_for("LeftOut")
    assert (late["reason"], late["members"]) == ("its host could not be reached", [0, 1])


def test_an_outage_only_delays_the_answer(start):
    job = start("ab", 8.0).settle()
    job.cut("a", "b")
    attempts = job.proxy.connections.count(("b", "a"))
    job.do(job.ranks, "shrink")
    until(lambda: job.proxy.connections.count(("b", "a")) > attempts)
    job.cut()
    admitted(job, [0, 1])


def test_an_excluded_rank_is_told_why(start):
    job = start("abc")
    job.do([0, 1], "shrink", exclude=[2])
    admitted(job, [0, 1])
    job.do([2], "shrink")
    assert job.ranks[2].wait_for("LeftOut")["reason"] == "it was excluded"


def test_a_rank_that_withdrew_is_not_counted_in(start):
    job = start("abc")
    job.do([1], "shrink", timeout=2)
    job.do([1], "withdraw")
    job.do([0, 2], "shrink", timeout=2)
    admitted(job, [0, 2])


def test_a_group_within_one_host_shrinks_behind_a_firewall(start):
    job = start("abbb", cut="ab")
    job.do([1, 2, 3], "join", group="part", members=[1, 2, 3])
    job.ranks[1].process.kill()
    job.do([2, 3], "shrink", group="part")
    assert all(answer["memory"] for answer in admitted(job, [2, 3]))
