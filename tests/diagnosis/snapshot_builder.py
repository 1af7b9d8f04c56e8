"""Hand-made snapshots. It is now 100; unless a test says otherwise, calls have been blocked since 90."""

from msgspec.structs import replace

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action
from hangless.record._snapshot import (
    POINT_TO_POINT,
    Frame,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Silence,
    Site,
    Stacks,
    State,
    Thread,
)

NOW = 100.0
STEP = Site("/home/me/train.py", 88, "step")
SAVE = Site("/home/me/checkpoint.py", 17, "save")
MAIN = Thread("MainThread", (Frame("/home/me/train.py", 120, "main"), Frame("/home/me/train.py", 88, "step")))


class Scene:
    """A job whose ranks have all created the group "world"."""

    def __init__(self, size, **world):
        self.size = size
        self.ranks = {
            rank: RankSnapshot(rank, "node7", 4100 + rank, changed_at=1.0, heartbeat_at=NOW)
            for rank in range(size)
        }
        self.group("world", range(size), **world)

    def group(self, key, members, on=None, **fields):
        members = tuple(members)
        fields = {"name": key, "issued": 0, "completed": 0, **fields}
        for rank in members if on is None else on:
            self.set(rank, groups=(*self.ranks[rank].groups, Membership(key, members=members, **fields)))
        return self

    def set(self, ranks, **fields):
        for rank in _each(ranks):
            self.ranks[rank] = replace(self.ranks[rank], **fields)
        return self

    def view(self, ranks, key="world", **fields):
        for rank in _each(ranks):
            views = (replace(view, **fields) if view.key == key else view for view in self.ranks[rank].groups)
            self.set(rank, groups=tuple(views))
        return self

    def call(self, ranks, kind=Kind.ALL_REDUCE, group="world", waited=10.0, **fields):
        for rank in _each(ranks):
            state = self.ranks[rank]
            seq = next(view.issued for view in state.groups if view.key == group) + 1
            defaults = {
                "site": STEP,
                "issued_at": NOW - waited,
                "blocked_at": NOW,
                "timeout": 60.0,
                "waiters": 1,
            }
            if kind not in (Kind.BARRIER, Kind.CREATE):
                defaults |= {"dtype": "float32", "count": 1024, "itemsize": 4}
            if kind is Kind.ALL_REDUCE:
                defaults["reduce_op"] = "sum"
            call = Operation(len(state.operations), group, seq, kind, waited=waited, **defaults | fields)
            changed_at = max(state.changed_at, call.issued_at)
            self.set(rank, operations=(*state.operations, call), changed_at=changed_at)
            if kind not in POINT_TO_POINT:
                self.view(rank, group, issued=seq, **({"completed": seq} if call.state is State.DONE else {}))
        return self

    def done(self, ranks, kind=Kind.ALL_REDUCE, group="world", at=2.0, **fields):
        return self.call(ranks, kind, group, 0.0, state=State.DONE, issued_at=at, waiters=0, **fields)

    def threads(self, ranks, *others, main=MAIN, **fields):
        stacks = Stacks(**{"taken_at": NOW, "threads": (main, *others), "complete": True, **fields})
        return self.set(ranks, stacks=stacks)

    def silent(self, ranks, seconds=20.0, limit=15.0, host="node9", **fields):
        return self.set(ranks, host=host, silence=Silence(seconds, limit, **fields))

    def firewalled(self, ranks):
        self.silent(ranks, ever_heard=False)
        return self.set(ranks, has_ledger=False, groups=(), operations=())

    def job(self, now=NOW):
        return JobSnapshot(self.size, now, tuple(self.ranks.values()))

    def findings(self, now=NOW):
        return diagnose(self.job(now))

    def failure(self, cause, culprits, groups=("world",), now=NOW):
        return self._only(Action.RAISE, cause, culprits, groups, now)

    def warning(self, cause, culprits, groups=("world",)):
        return self._only(Action.WARN, cause, culprits, groups, NOW)

    def _only(self, action, cause, culprits, groups, now):
        findings = self.findings(now)
        summary = [(f.action, f.verdict.cause, f.verdict.culprits, f.groups) for f in findings]
        assert summary == [(action, cause, tuple(culprits), set(groups))], findings
        return findings[0]


def says(finding, *phrases):
    message = getattr(finding, "verdict", finding).message
    for phrase in phrases:
        assert phrase in message, message


def _each(ranks):
    return [ranks] if isinstance(ranks, int) else ranks
