"""When the coordinator may let a rank of its own host leave."""

from hangless.monitor._hosts import Host
from hangless.monitor.cluster._gather import Gather
from hangless.monitor.cluster._handover import OwnHandover
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._timing import Timing


def test_a_rank_is_kept_for_a_host_that_is_heard_of_but_has_yet_to_answer():
    here, other = (Host(name, name, "127.0.0.1", 1, (rank,)) for rank, name in enumerate("ab"))
    timing = Timing(15.0, 2, lambda: 100.0)
    table = HostTable(here, timing)
    table.add(other)
    table.heard.add(other.ranks)
    gather = Gather(table, timing, 2, lambda host, call: None)
    gather.set_hosts(table.order())
    handover = OwnHandover(table, gather, lambda host, call: None)
    assert handover.send()
    gather.contacts["b"].is_over = True
    assert not handover.send()
