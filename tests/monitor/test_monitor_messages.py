"""Snapshots on their way to the coordinator: clocks, packing, and sizes in a large job."""

import math
import runpy
import select
import socket
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect
from msgspec.structs import replace

from hangless.monitor import _protocol as protocol
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset, translate
from hangless.monitor.net._packing import Packer, unpack
from hangless.monitor.net._rank_ranges import from_ranges, ranges_fit, to_ranges
from hangless.record._report import FILE_NAME, read_report
from hangless.record._snapshot import Death, Frame, Kind, Membership, Operation, RankSnapshot, Thread
from hangless.record._verdict import Cause, Verdict
from hangless.system import _unix_socket as unix_socket

SCALE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "scale.py"))
DURATIONS = {"waited", "timeout", "seconds", "limit", "warn_after", "deadlock_grace"}


def filled(kind, number, within=()):
    """A value of that type with every field set, and each float to `number`. `within` ends a recursion."""
    match kind:
        case inspect.StructType():
            within = (*within, kind.cls)
            return kind.cls(**{field.name: filled(field.type, number, within) for field in kind.fields})
        case inspect.UnionType():
            return filled(kind.types[0], number, within)
        case inspect.VarTupleType():
            is_nested = within.count(getattr(kind.item_type, "cls", None)) > 1
            return () if is_nested else (filled(kind.item_type, number, within),)
        case inspect.EnumType():
            return next(iter(kind.cls))
    return {inspect.FloatType: number, inspect.IntType: 1, inspect.StrType: "x", inspect.BoolType: True}[
        type(kind)
    ]


def floats(value, name=""):
    """Yields each float in a nested value, with the name of its field."""
    if isinstance(value, float):
        yield name, value
    elif isinstance(value, dict):
        yield from (pair for key, item in value.items() for pair in floats(item, key))
    elif isinstance(value, tuple | list):
        yield from (pair for item in value for pair in floats(item, name))


def full_rank(number=50.0):
    return replace(filled(inspect.type_info(RankSnapshot), number), silence=None)


def sent(ranks, world_size, detailed_groups=()):
    """Returns the snapshots as another monitor receives them, and the size of the message."""
    data = wire.encode(wire.SnapshotReply(1, 0.0, Packer().pack(ranks, detailed_groups)))
    reply = wire.decode_answer(data, world_size)
    return reply and unpack(reply.packed, world_size), len(data)


def test_every_time_is_moved_and_only_blocked_at_to_its_earliest():
    moved = set(floats(msgspec.to_builtins(translate(full_rank(), Offset(100, 101)))))
    expected = dict.fromkeys(DURATIONS, 50.0) | {"blocked_at": 150.0}
    assert moved == {(name, expected.get(name, 151.0)) for name, _ in moved}


def test_never_stays_never_and_nothing_else_becomes_it():
    assert translate(full_rank(0.0), Offset(100, 101)) == full_rank(0.0)
    assert translate(full_rank(), Offset(-50, -50)).death.at > 0


def test_an_offset_keeps_the_quickest_trip_each_way_until_a_clock_jumps():
    slow_back = Offset.of_round_trip(10, 1010.25, 12)
    slow_out = Offset.of_round_trip(20, 1022, 22.5)
    both = slow_back.narrowed(slow_out, 0)
    assert both == Offset(-1000.25, -999.5)
    assert both.narrowed(Offset.of_round_trip(30, 5030, 31), 10) is None


@pytest.mark.parametrize("ranks", [(), (3,), (0, 1, 2, 9), (9, 6, 3, 0), (4, 0, 9, 1, 2), (0, 9)], ids=str)
def test_ranges_keep_any_order(ranks):
    assert from_ranges(to_ranges(ranks)) == ranks
    assert ranges_fit(to_ranges(ranks), 10)
    assert not ranks or not ranges_fit(to_ranges(ranks), max(ranks))


def test_packing_loses_nothing():
    ranks = (full_rank(), RankSnapshot(0, has_ledger=False))
    assert sent(ranks, 2)[0] == ranks


def test_a_large_group_and_its_verdict_are_sent_and_held_once():
    members = tuple(range(16384))
    verdict = Verdict(Cause.DIED, (9,), "x" * 2000)
    group = Membership("world", "0", members, verdict=verdict, shrunk_to=members[1:])
    hosts = [
        [RankSnapshot(r, groups=(replace(group, failed_at=r),)) for r in range(at, at + 8)] for at in (0, 8)
    ]
    (first, size), (second, _) = (sent(host, 16384) for host in hosts)
    assert size < 4000
    one = first[0].groups[0]
    other = second[7].groups[0]
    assert one.members is other.members and one.shrunk_to is other.shrunk_to and one.verdict is other.verdict


def test_a_stack_that_different_calls_share_is_sent_and_held_once():
    stack = Thread("MainThread", (Frame("x" * 20_000, 1, "step"),))
    call = replace(full_rank().operations[0], stack=stack)
    ranks = tuple(RankSnapshot(r, operations=(replace(call, group=str(r)),)) for r in range(8))
    received, size = sent(ranks, 8)
    assert received == ranks
    assert size < 2 * 20_000
    assert len({id(rank.operations[0].stack) for rank in received}) == 1


def test_groups_of_which_a_rank_is_no_member_are_sent_when_asked_for():
    rank = RankSnapshot(0, groups=(Membership("own", "1", (0, 1)), Membership("other", "2", (1, 2))))
    assert sent([rank], 3)[0][0].groups == rank.groups[:1]
    assert sent([rank], 3, {"2"})[0] == (rank,)


@pytest.mark.parametrize(
    "changes",
    [
        {"rank": 2},
        {"changed_at": math.inf},
        {"death": Death(math.nan)},
        {"groups": (Membership("key", "name", (0, 7)),)},
        {"groups": (Membership("key", "name", (0,), verdict=Verdict(Cause.DIED, (7,), "")),)},
        {"operations": (Operation(1, "key", 1, Kind.SEND, peer=7),)},
        {"operations": (Operation(1, "key", 1, Kind.BARRIER, waited=math.nan),)},
    ],
)
def test_an_absurd_snapshot_is_refused(changes):
    assert sent([replace(RankSnapshot(0), **changes)], 2)[0] is None


def test_a_rank_can_be_told_more_than_fits_one_message():
    answer = protocol.Admitted(tuple(protocol.Peer(rank, 0, 0) for rank in range(16384)), "job", "secret")
    monitor, rank = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with monitor, rank:
        assert unix_socket.send(monitor, answer)
        assert select.select([rank], [], [], 0)[0]
        assert unix_socket.receive(rank, protocol.Admitted) == (answer, [])


def test_the_same_bug_on_every_host_costs_each_only_a_few_verdicts(tmp_path):
    job = SCALE["Simulation"](64, str(tmp_path))
    job.heartbeat()
    job.inject(
        lambda rank: SCALE["waiting"](rank, SCALE["TENSOR"], 20.0, count=2 if rank.rank % 8 == 3 else 1)
    )
    for _ in range(2):  # The second adds the history.
        job.round()
    for host in job.hosts:
        assert (host.ranks[3],) in [verdict.culprits for verdict in job.verdicts[host.id]]
        assert len(job.verdicts[host.id]) <= 4
    assert len(read_report(tmp_path / FILE_NAME).later_verdicts) <= 1


@pytest.mark.parametrize("fault", SCALE["FAULTS"], ids=lambda fault: fault.__name__)
@pytest.mark.parametrize("hosts", [32, 128])
def test_the_simulated_job_names_its_culprit_on_every_host(fault, hosts):
    result = SCALE["simulate"](fault, hosts)
    is_lost = fault.__name__ == "unreachable"
    assert result.verdict.cause == fault.__name__
    assert result.verdict.culprits == (tuple(range(40, 48)) if is_lost else (43,))
    assert result.hosts_told == (hosts - 1 if is_lost else hosts)
    assert len(result.verdict.message.splitlines()) <= 40
