"""Runs generated programs on made-up GPUs with NCCL's manners, and keeps what each ledger would show.

Hosts only enqueue. A call runs when all that it is ordered after has ended, a small send and a broadcast's
root finish alone, a batch ends as a whole, and the watchdog sees all this a little late.
"""

from dataclasses import dataclass, field

from hangless.record._snapshot import (
    Death,
    Departure,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Site,
    State,
)

TIMEOUT = 600.0
STEP_INTERVAL = 0.0002
MESSAGES = (Kind.SEND, Kind.RECV)


@dataclass(eq=False)
class Kernel:
    """Work on a stream that is no call, and takes this long."""

    seconds: float
    after: list = field(default_factory=list)
    began_at: float = 0.0
    done: bool = False


@dataclass(eq=False)
class Call:
    """A call as the program states it, and what the ledger records of it once it is launched."""

    group: str
    kind: Kind
    line: int
    peer: int | None = None
    count: int = 8
    id: int = 0
    seq: int = 0
    digest: int = 0
    number: int = 0
    """Among the messages between its two ranks."""
    issued_at: float = 0.0


@dataclass(eq=False)
class Launch:
    """One collective, or a batch of sends and receives."""

    calls: list
    ordered: bool = True
    after: list = field(default_factory=list)
    holder: "Launch | None" = None
    ahead: "Launch | None" = None
    """The one before it on NCCL's own stream, which all messages and asynchronous calls of a group use."""
    reached: bool = False
    done: bool = False
    # What the watchdog has seen.
    started_at: float = 0.0
    blocked_at: float = 0.0
    seen_done: bool = False


def unbatched(group, line, peer, kinds):
    """The steps of an isend or irecv for each of `kinds`, and then of the waits for them."""
    launches = [Launch([Call(group, kind, line, peer)], False) for kind in kinds]
    return launches + [("wait", launch) for launch in launches]


def generate(rng, size, steps, longest_pause=0.0):
    """A correct job. A step is a Launch, a Kernel, ("wait", launch), ("sleep", seconds) or "item"."""
    groups = {"world/cuda": tuple(range(size))}
    for index in range(rng.randint(1, 3)):
        groups[f"g{index}/cuda"] = tuple(sorted(rng.sample(range(size), rng.randint(2, size))))
    programs = [[] for _ in range(size)]
    for line in range(steps):
        key = rng.choice(list(groups))
        choice = rng.random()
        members = groups[key]
        if choice < 0.08:
            one, other = rng.sample(members, 2)
            programs[one] += unbatched(key, line, other, MESSAGES)
            programs[other] += unbatched(key, line, one, MESSAGES[::-1])
        elif choice < 0.15:
            source, target = rng.sample(members, 2)
            programs[source].append(Launch([Call(key, Kind.SEND, line, target)]))
            programs[target].append(Launch([Call(key, Kind.RECV, line, source)]))
        elif choice < 0.3:
            for place, rank in enumerate(members):
                send = Call(key, Kind.SEND, line, members[(place + 1) % len(members)])
                programs[rank].append(Launch([send, Call(key, Kind.RECV, line, members[place - 1])]))
        elif choice < 0.45:  # Asynchronous calls on all groups, in an order of each rank's own.
            for rank, program in enumerate(programs):
                own = [Launch([Call(k, Kind.ALL_REDUCE, line)], False) for k in groups if rank in groups[k]]
                program += rng.sample(own, len(own)) + [("wait", launch) for launch in own]
        else:
            root = rng.choice(members) if choice < 0.6 else None
            kind = Kind.ALL_REDUCE if root is None else Kind.BROADCAST
            for rank in members:
                programs[rank].append(Launch([Call(key, kind, line, root)]))
        for program in programs:
            pause = rng.random() * longest_pause
            program += rng.choice([[], [], [], [], [], ["item"], [Kernel(pause)], [("sleep", pause)]])
    return groups, programs


@dataclass
class Process:
    """One rank: its remaining program, and the work that it has enqueued."""

    rank: int
    program: list
    work: list = field(default_factory=list)
    stream: list = field(default_factory=list)
    """What the next thing on its stream is ordered after."""
    holder: Launch | None = None
    last_on_nccl: dict = field(default_factory=dict)
    counts: dict = field(default_factory=dict)
    digests: dict = field(default_factory=dict)
    wakes_at: float = 0.0
    changed_at: float = 0.0
    fate: str = ""
    fate_at: float = 0.0

    @property
    def launches(self):
        return [work for work in self.work if isinstance(work, Launch)]

    def count(self, what):
        self.counts[what] = self.counts.get(what, 0) + 1
        return self.counts[what]


def _order_after(launch):
    while launch:
        launch.ordered = True
        launch = launch.ahead


def _blocker(launch):
    """What the watchdog knows this launch to be directly behind."""
    return next((each for each in (launch.holder, launch.ahead) if each and not each.seen_done), None)


class Simulator:
    """Moves the host, the device and the watchdog of each rank in small steps, in random order."""

    def __init__(self, rng, groups, programs, *, mismatches_hang=False):
        self.rng = rng
        self.groups = groups
        self.now = 1.0
        self.mismatches_hang = mismatches_hang
        self.processes = [Process(rank, list(program)) for rank, program in enumerate(programs)]
        self.running = {}

    def run(self, seconds=0.0, after_step=lambda: None):
        """Lets that time pass, and goes on until nothing can move."""
        self.now += seconds
        parts = [(part, p) for p in self.processes for part in (self._host, self._device, self._watchdog)]
        moved = True
        while moved:
            moved = False
            for part, process in self.rng.sample(parts, len(parts)):
                self.now += STEP_INTERVAL
                moved |= process.fate not in ("exit", "die") and part(process)
            after_step()

    def _host(self, process):
        step = process.program[0] if process.program else "exit"
        if process.fate or self.now < process.wakes_at:
            return False
        if step == "item" and not all(work.done for work in process.stream):
            return False
        if step == "exit" and not all(launch.seen_done for launch in process.launches):
            return False
        del process.program[:1]
        match step:
            case "exit" | "die" | "hang":
                process.fate = step
                process.fate_at = self.now
            case ("sleep", seconds):
                process.wakes_at = self.now + seconds
            case ("wait", launch):
                _order_after(launch)
                process.holder = launch
                process.changed_at = self.now
                process.stream = [*process.stream, launch]
            case Kernel():
                step.after = process.stream
                process.stream = [step]
                process.work.append(step)
            case Launch():
                self._launch(process, step)
        return True

    def _launch(self, process, launch):
        for call in launch.calls:
            call.id = process.count("calls")
            call.issued_at = self.now
            process.changed_at = self.now
            if call.kind in MESSAGES:
                call.number = process.count((call.group, call.kind, call.peer))
            else:
                facts = process.digests.get(call.group), call.kind, call.peer, call.count
                call.seq = process.count(call.group)
                call.digest = hash(facts)
                process.digests[call.group] = call.digest
        launch.after = process.stream
        launch.holder = process.holder
        process.work.append(launch)
        if call.kind in MESSAGES or not launch.ordered:
            launch.ahead = process.last_on_nccl.get(call.group)
            process.last_on_nccl[call.group] = launch
        if launch.ordered:
            _order_after(launch)
            process.stream = [launch]
            process.holder = launch

    def _device(self, process):
        busy = set()
        for work in process.work:
            if work.done:
                continue
            group = work.calls[0].group if isinstance(work, Launch) else None
            is_next = group not in busy  # A communicator runs one thing at a time.
            busy.update({group} - {None})
            if not all(earlier.done for earlier in work.after):
                continue
            if isinstance(work, Kernel):
                work.began_at = work.began_at or self.now
                work.done = self.now >= work.began_at + work.seconds
            elif not work.reached:
                work.reached = True
                return True
            elif is_next:
                if (
                    fresh := {self._name(process.rank, c): c for c in work.calls}.items()
                    - self.running.items()
                ):
                    self.running.update(fresh)
                    return True
                work.done = all(self._has_moved(process.rank, call) for call in work.calls)
            if work.done:
                return True
        return False

    @staticmethod
    def _name(rank, call):
        if call.kind in MESSAGES:
            return call.group, rank, call.kind, call.peer, call.number
        return call.group, rank, call.seq

    def _has_moved(self, rank, call):
        if call.kind in MESSAGES:
            other = Kind.RECV if call.kind is Kind.SEND else Kind.SEND
            is_small = call.kind is Kind.SEND and call.line % 2
            return is_small or (call.group, call.peer, other, rank, call.number) in self.running
        needed = [call.peer] if call.kind is Kind.BROADCAST else self.groups[call.group]
        others = [self.running.get((call.group, member, call.seq)) for member in needed]
        return all(other and not (self.mismatches_hang and other.count != call.count) for other in others)

    def _watchdog(self, process):
        before = process.changed_at
        heads = set()
        for launch in process.launches:
            call = launch.calls[0]
            if launch.done and not launch.seen_done:
                launch.seen_done = True
                process.changed_at = self.now
            elif not launch.done and (call.kind in MESSAGES or call.group not in heads):
                if call.kind not in MESSAGES:
                    heads.add(call.group)
                is_next = not launch.ahead or launch.ahead.seen_done
                if launch.reached and is_next and not launch.started_at:
                    launch.started_at = self.now
                    process.changed_at = self.now
                launch.blocked_at = launch.started_at and self.now
        return process.changed_at != before

    def read(self, process, in_full):
        calls = [self._record(launch, call) for launch in process.launches for call in launch.calls]
        done = [call for call in calls if call.state is State.DONE and call.kind not in MESSAGES]
        last = {call.group: call.seq for call in done}
        held = {call.id for call in done if call.seq == last[call.group] or call.seq % 4 == 0}
        views = (
            Membership(key, key, members, issued=process.counts.get(key, 0), completed=last.get(key, 0))
            for key, members in self.groups.items()
            if process.rank in members
        )
        return RankSnapshot(
            process.rank,
            changed_at=process.changed_at,
            heartbeat_at=self.now,
            groups=tuple(views),
            operations=tuple(c for c in calls if in_full or c.state is State.PENDING or c.id in held),
            left=Departure(process.fate_at, "exited") if process.fate == "exit" else None,
            death=Death(process.fate_at, "SIGKILL") if process.fate == "die" else None,
        )

    @staticmethod
    def _record(launch, call):
        pending = not launch.seen_done
        holder = _blocker(launch)
        while holder and not holder.started_at:
            holder = _blocker(holder)
        counts = pending and (launch.ordered or call.kind not in MESSAGES)
        return Operation(
            call.id,
            call.group,
            call.seq,
            call.kind,
            State.PENDING if pending else State.DONE,
            Site("job.py", call.line, "main"),
            "float32",
            call.count,
            peer=call.peer,
            tag=int(len(launch.calls) == 1) if call.kind in MESSAGES else call.digest,
            issued_at=call.issued_at,
            blocked_at=launch.blocked_at,
            waited=launch.blocked_at - launch.started_at if counts else 0.0,
            timeout=TIMEOUT,
            timed_waiters=int(pending and launch.ordered),
            on_stream=True,
            queued=pending and not launch.started_at,
            offered=holder.calls[-1].id if holder else 0,
        )

    def snapshot(self, in_full=False):
        ranks = tuple(self.read(process, in_full) for process in self.processes)
        return JobSnapshot(len(ranks), self.now + STEP_INTERVAL, ranks)
