"""Which hosts the coordinator sends a verdict to."""

from hangless.monitor._hosts import Host
from hangless.monitor._protocol import JobInfo
from hangless.monitor.cluster._coordinator import Coordinator
from hangless.monitor.cluster._gather import Round
from hangless.monitor.net._host_table import HostTable, PortState, ProbedPort
from hangless.monitor.net._messages import MAX_HISTORY
from hangless.monitor.net._timing import Timing
from hangless.record._snapshot import Abort, JobSnapshot, Membership, RankSnapshot, Silence, Site


def test_a_host_that_is_late_for_the_deciding_round_is_sent_the_verdict_unless_it_is_gone():
    hosts = [Host(name, name, "127.0.0.1", 1, (rank,)) for rank, name in enumerate("abc")]
    table = HostTable(hosts[0], Timing(15.0, 3, lambda: 100.0))
    for host in hosts:
        table.add(host)
    table.ports["c"] = ProbedPort(PortState.REFUSED, 100.0)
    world = ("world", "world", (0, 1, 2))
    abort = Abort(99.0, "a bad loss", Site("train.py", 1, "main"))
    ranks = (
        RankSnapshot(0, "a", groups=(Membership(*world, abort=abort),)),
        RankSnapshot(1, "b", groups=(Membership(*world),), silence=Silence(0.5, 15.0)),
        RankSnapshot(2, "c", groups=(Membership(*world),), silence=Silence(0.5, 15.0)),
    )
    sent = {}
    job = JobInfo("job", 3, None, None)
    coordinator = Coordinator(job, table, lambda host, commands: sent.update({host.id: commands}))
    round = Round(1, MAX_HISTORY // 3, frozenset(), 100.0, 0.0, awaited={"b", "c"}, answered={"a"})
    coordinator.diagnose(round, JobSnapshot(3, 100.0, ranks))
    causes = {host: [each.verdict.cause for each in commands.failures] for host, commands in sent.items()}
    assert causes == {"a": ["aborted"], "b": ["aborted"]}
    assert sent["b"].may_end_ranks
