"""Runs generated programs one step at a time and keeps what each rank's ledger would show.

It shares nothing with the diagnosis but the snapshot types: calls complete here because the
simulator carries them out, not because anything reasons about who waits for whom.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.record._snapshot import (
    Abort,
    Death,
    Departure,
    Failure,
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

TIMEOUT = 600.0
UNREACHABLE_AFTER = 200.0
STEP_INTERVAL = 0.001
COLLECTIVES = (Kind.ALL_REDUCE, Kind.BARRIER, Kind.BROADCAST, Kind.ALL_GATHER)


@dataclass(eq=False)
class Call:
    """A call as the program states it, and how far it has come once it is issued."""

    group: str
    kind: Kind
    line: int
    peer: int | None = None
    tag: int = 0
    count: int = 8
    blocking: bool = True
    seq: int = 0
    id: int = 0
    issued_at: float = 0.0
    blocked_at: float = 0.0
    matched: int | None = None
    done: bool = False
    awaited: bool = False
    error_at: float = 0.0


def generate(rng, size, steps):
    """A correct job: each rank's program is its share of one global order of calls.

    A step is a Call, or ("wait", call) for an asynchronous one.
    """
    groups = {"world": tuple(range(size))}
    for index in range(rng.randint(1, 4)):
        groups[f"g{index}"] = tuple(sorted(rng.sample(range(size), rng.randint(2, size))))
    programs = [[] for _ in range(size)]
    unawaited = [[] for _ in range(size)]

    def add(rank, call):
        call.blocking = rng.random() < 0.7
        programs[rank].append(call)
        if not call.blocking:
            unawaited[rank].append(call)
        while unawaited[rank] and rng.random() < 0.5:
            programs[rank].append(("wait", unawaited[rank].pop(rng.randrange(len(unawaited[rank])))))

    for line in range(steps):
        key = rng.choice(list(groups))
        if rng.random() < 0.4:
            source, target = rng.sample(groups[key], 2)
            anyone = rng.random() < 0.25
            tag = 100 + line if anyone else rng.randrange(2)
            add(source, Call(key, Kind.SEND, line, target, tag))
            add(target, Call(key, Kind.RECV, line, None if anyone else source, tag))
        else:
            kind = rng.choice(COLLECTIVES)
            root = rng.choice(groups[key]) if kind is Kind.BROADCAST else None
            for rank in groups[key]:
                add(rank, Call(key, kind, line, root))
    for rank in range(size):
        programs[rank] += [("wait", call) for call in unawaited[rank]]
    return groups, programs


@dataclass
class Process:
    """One rank: its remaining program, and the state that its ledger would show."""

    rank: int
    program: list
    pending: list = field(default_factory=list)
    last: dict = field(default_factory=dict)
    issued: dict = field(default_factory=dict)
    completed: dict = field(default_factory=dict)
    calls: int = 0
    changed_at: float = 0.0
    fate: str = ""
    """Why it runs no more: "exit", "die", "raise", "sleep", "stop", "abort" or "failed"."""
    fate_at: float = 0.0
    failure: Failure | None = None
    verdicts: dict = field(default_factory=dict)
    last_seen: RankSnapshot | None = None
    """What the observer had of it when its host fell silent."""
    silent_since: float | None = None
    """None if it was never heard."""


class Simulator:
    """Moves the engine and the thread of each rank in small steps, in random order."""

    def __init__(self, rng, groups, programs):
        self.rng = rng
        self.groups = groups
        self.now = 1.0
        self.processes = [Process(rank, list(program)) for rank, program in enumerate(programs)]
        self.entered = {}
        self.has_connections = False
        """Whether a call breaks, as on Gloo, when a rank that it needs has closed its connections."""

    def silence(self, ranks, *, ever_heard=True):
        """The observer loses sight of these ranks, which run on."""
        for rank in ranks:
            process = self.processes[rank]
            bare = RankSnapshot(rank, has_ledger=False)
            process.last_seen = self.read(process) if ever_heard and self.rng.random() < 0.7 else bare
            process.silent_since = self.now - self.rng.random() if ever_heard else None

    def step(self, process):
        """Let one rank's engine, then its thread, do one thing. False if neither can."""
        self.now += STEP_INTERVAL
        if process.fate in ("exit", "die", "raise", "stop", "failed"):
            return False
        return self._progress(process) or (not process.fate and self._advance(process))

    def run(self, after_step=lambda process: None):
        """Until nothing can move. Some ranks are much slower than others."""
        speed = [self.rng.choice((0.15, 1.0)) for _ in self.processes]
        idle = set()
        while len(idle) < len(self.processes):
            for process in self.rng.sample(self.processes, len(self.processes)):
                if self.rng.random() < speed[process.rank]:
                    idle = set() if self.step(process) else idle | {process.rank}
                    after_step(process)

    def sleep(self, seconds):
        self.now += seconds
        self.run()

    def deliver(self, finding):
        for key in finding.groups:
            for rank in self.groups[key]:
                if not self.processes[rank].last_seen:
                    self.processes[rank].verdicts.setdefault(key, (finding.verdict, self.now))

    def _breaks(self, call):
        if call.kind in COLLECTIVES:
            peers = self.groups[call.group]
        else:
            peers = [] if call.peer is None else [call.peer]
        return self.has_connections and any(
            peer.fate in ("exit", "die", "raise", "abort", "failed") or call.group in peer.verdicts
            for peer in map(self.processes.__getitem__, peers)
        )

    def _progress(self, process):
        heads = set()
        for call in process.pending:
            if call.group in process.verdicts:
                continue
            if call.kind in COLLECTIVES:
                if call.group in heads:
                    continue
                heads.add(call.group)
                calls = self.entered[call.group, call.seq]
                ready = len(calls) == len(self.groups[call.group]) and len(set(calls)) == 1
            else:
                ready = call.matched is not None or (call.kind is Kind.RECV and self._match(process, call))
            if ready and not call.error_at:
                call.done = True
                call.awaited = False
                process.changed_at = self.now
                process.pending.remove(call)
                if call.kind in COLLECTIVES:
                    process.completed[call.group] = call.seq
                return True
            call.blocked_at = self.now
            if not call.error_at and self._breaks(call):
                call.error_at = self.now
        return False

    def _match(self, process, receive):
        for source in self.groups[receive.group] if receive.peer is None else [receive.peer]:
            sender = self.processes[source]
            wanted = (Kind.SEND, receive.group, process.rank, receive.tag, None)
            for send in sender.pending:
                if (send.kind, send.group, send.peer, send.tag, send.matched) == wanted:
                    send.matched = process.rank
                    receive.matched = source
                    sender.changed_at = self.now
                    return True
        return False

    def _advance(self, process):
        step = process.program[0] if process.program else "exit"
        if isinstance(step, str):
            process.fate = step
            process.fate_at = self.now
        elif isinstance(step, Call):
            self._issue(process, step)
            process.program[:1] = [("wait", step)] if step.blocking else []
        elif step[1].done:
            del process.program[0]
        elif step[1].group in process.verdicts:
            process.fate = "failed"
            process.fate_at = self.now
            step[1].awaited = False
            process.failure = Failure("CollectiveError", "", verdict=process.verdicts[step[1].group][0])
        elif step[1].awaited:
            return False
        else:
            step[1].awaited = True
            process.changed_at = self.now
        return True

    def _issue(self, process, call):
        process.calls += 1
        call.id = process.calls
        call.issued_at = self.now
        process.changed_at = self.now
        process.pending.append(call)
        process.last[call.group] = call
        if call.kind in COLLECTIVES:
            call.seq = process.issued.get(call.group, 0) + 1
            process.issued[call.group] = call.seq
            self.entered.setdefault((call.group, call.seq), []).append((call.kind, call.peer, call.count))

    def read(self, process):
        if process.last_seen:
            heard = process.silent_since is not None
            silence = Silence(self.now - (process.silent_since or 0.0), UNREACHABLE_AFTER, heard)
            return replace(process.last_seen, silence=silence)
        fate = process.fate
        at = process.fate_at
        failure = Failure("ValueError", "planted") if fate == "raise" else process.failure
        views = []
        for key, members in self.groups.items():
            if process.rank in members:
                verdict, failed_at = process.verdicts.get(key, (None, 0.0))
                views.append(
                    Membership(
                        key,
                        key,
                        members,
                        issued=process.issued.get(key, 0),
                        completed=process.completed.get(key, 0),
                        abort=Abort(at) if fate == "abort" else None,
                        verdict=verdict,
                        failed_at=failed_at,
                    )
                )
        calls = sorted({*process.pending, *process.last.values()}, key=lambda call: call.id)
        return RankSnapshot(
            process.rank,
            changed_at=process.changed_at,
            heartbeat_at=self.now,
            groups=tuple(views),
            operations=tuple(self._record(process, call) for call in calls),
            left=Departure(at, "exited", failure=failure) if fate in ("exit", "raise", "failed") else None,
            death=Death(at, "SIGKILL") if fate == "die" else None,
            stopped=fate == "stop",
            stacks=Stacks(self.now + STEP_INTERVAL / 2, (Thread("MainThread"),), complete=True),
        )

    def _record(self, process, call):
        failed = call.group in process.verdicts
        counts = call.blocked_at and (call.kind in COLLECTIVES or call.awaited)
        return Operation(
            call.id,
            call.group,
            call.seq,
            call.kind,
            State.DONE if call.done else State.FAILED if failed else State.PENDING,
            Site("job.py", call.line, "main"),
            "float32",
            call.count,
            peer=call.peer,
            tag=call.tag,
            issued_at=call.issued_at,
            blocked_at=call.blocked_at,
            waited=call.blocked_at - call.issued_at if counts else 0.0,
            timeout=TIMEOUT,
            waiters=int(call.awaited),
            matched=call.matched,
            error="Connection closed by peer" if call.error_at else "",
            error_at=call.error_at,
        )

    def snapshot(self, ranks=None):
        ranks = ranks or [self.read(process) for process in self.processes]
        return JobSnapshot(len(self.processes), self.now + STEP_INTERVAL, tuple(ranks))
