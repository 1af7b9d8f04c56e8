"""When the coordinator's own host gets its commands."""

import pytest

from hangless.monitor._hosts import Host
from hangless.monitor.cluster._command_sender import CommandSender
from hangless.monitor.net._host_table import HostTable, PortState, ProbedPort
from hangless.monitor.net._messages import Commands, GroupFailure, Stop
from hangless.monitor.net._timing import REPLY_TIMEOUT, Timing
from hangless.record._verdict import Cause, Verdict

HOSTS = {name: Host(name, name, "127.0.0.1", 1, (rank,)) for rank, name in enumerate("abc")}
VERDICT = Verdict(Cause.ABORTED, (0,), "rank 0 aborted")
FAIL = Commands(failures=(GroupFailure(VERDICT, {"world": 1}, (), blameless=False),))
PRINT = Commands(failures=(GroupFailure(VERDICT, {}, (), blameless=False),))
STOP = Commands(stop=Stop(((0, 3),), 0.0))
LOG = Commands(logs=((0, "a warning"),))


class Sender(CommandSender):
    """The sender of host a, with a clock that the test sets and a list of what it has sent."""

    def __init__(self):
        self.time = 0.0
        self.sent = []
        timing = Timing(15.0, len(HOSTS), lambda: self.time)
        self.table = HostTable(HOSTS["a"], timing)
        super().__init__(self.table, timing, lambda host, commands: self.sent.append((host.id, commands)))

    def send_round(self, **commands_by_host):
        for name, commands in commands_by_host.items():
            self.send(HOSTS[name], commands)
        self.poll()

    @property
    def own(self):
        return [commands for host, commands in self.sent if host == "a"]


@pytest.mark.parametrize("commands", [FAIL, STOP])
def test_what_may_end_a_rank_and_all_that_follows_wait_for_every_other_host(commands):
    sender = Sender()
    sender.send_round(a=commands, b=commands, c=commands)
    sender.on_delivered("b")
    sender.send_round(a=LOG)
    assert sender.sent == [("b", commands), ("c", commands)]
    sender.on_delivered("c")
    assert sender.own == [commands, LOG]
    assert not sender.is_holding


def test_a_host_whose_ranks_have_ended_is_not_waited_for():
    sender = Sender()
    sender.table.final_snapshots["b"] = ()
    sender.send_round(a=STOP, b=STOP, c=STOP)
    assert not sender.own
    sender.table.ports["c"] = ProbedPort(PortState.REFUSED, 0.0)
    sender.poll()
    assert sender.own == [STOP]


def test_a_host_that_never_confirms_delays_it_once_however_often_the_verdict_is_sent():
    sender = Sender()
    sender.send_round(a=FAIL, b=FAIL)
    sender.time = 0.9 * REPLY_TIMEOUT
    sender.send_round(a=FAIL, b=FAIL)
    assert not sender.own
    sender.time = REPLY_TIMEOUT
    sender.poll()
    sender.send_round(a=FAIL, c=FAIL)
    sender.on_delivered("c")
    assert sender.own == [FAIL] * 3


@pytest.mark.parametrize(("own", "other"), [(FAIL, PRINT), (FAIL, LOG), (PRINT, FAIL), (LOG, FAIL)])
def test_nothing_waits_unless_ranks_here_and_elsewhere_get_a_verdict(own, other):
    sender = Sender()
    sender.send_round(a=own, b=other)
    assert sender.sent == [("b", other), ("a", own)]
