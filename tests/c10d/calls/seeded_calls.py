"""Every call of torch.distributed, as a function that issues it on seeded values and states its result."""

import random

import torch
import torch.distributed as dist
from c10d.calls.local_reference import assert_same_bits, reduced, values

# Torch renamed these after 2.11.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Case:
    """One call. With `strided`, each rank lays out each tensor in a way of its own."""

    def __init__(self, seed, count, dtype=torch.float32, op="SUM", *, strided=False, group=None):
        self.about = f"{seed=}, {count=}, {dtype}, {op}, {strided=}"
        self.seed, self.count, self.dtype, self.op_name, self.strided = seed, count, dtype, op, strided
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)
        self.shared, self._own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.root = self.shared.randrange(self.size)
        self.factors = [self.shared.uniform(-2, 2) for _ in self.ranks]
        self.asynchronous = self._own.random() < 0.5  # Ranks need not agree on it.
        self.works, self._memories = [], []

    @property
    def op(self):
        if self.op_name != "PREMUL_SUM":
            return getattr(dist.ReduceOp, self.op_name)
        factor = self.factors[self.rank]
        as_tensor = (self.seed + self.rank) % 2
        return dist._make_nccl_premul_sum(
            torch.tensor([factor], dtype=torch.float64) if as_tensor else factor
        )

    def values(self, rank, part=0, count=None):
        return values(self.count if count is None else count, self.dtype, self.seed, rank, part)

    def reduced(self, part=0, count=None):
        return reduced([self.values(rank, part, count) for rank in self.ranks], self.op_name, self.factors)

    def uneven(self):
        """A count for each rank, with one at the full size."""
        counts = [self.shared.choice([0, self.shared.randint(0, self.count)]) for _ in self.ranks]
        counts[self.shared.randrange(self.size)] = self.count
        return counts

    def _shape(self, count):
        shape = []
        for factor in self._own.sample([1, 2, 3, 4, 5, 7], 3):
            if count % factor == 0:
                shape.append(factor)
                count //= factor
        shape.insert(self._own.randint(0, len(shape)), count)
        return shape

    def _strides(self, shape):
        strides, extent = [1] * len(shape), 1
        for dimension in self._own.sample(range(len(shape)), len(shape)):
            strides[dimension] = extent + self._own.choice([0, 0, 1])
            extent = strides[dimension] * max(shape[dimension], 1)
        return strides, extent

    def tensor(self, before=None, after=None, flat=False):
        """A tensor amid other data. The call must turn `before` into `after` and touch nothing else."""
        count = (after if before is None else before).numel()
        shape = self._shape(count) if self.strided and not flat else [count]
        strides, extent = self._strides(shape) if self.strided else ([1], count)
        memory = values(extent + 6, self.dtype, self.seed, self.rank, 1000 + len(self._memories))
        tensor = memory.as_strided(shape, strides, 3)
        if before is not None:
            tensor.copy_(before.view(shape))
        expected = memory.clone()
        if after is not None:
            expected.as_strided(shape, strides, 3).copy_(after.view(shape))
        self._memories.append((memory, expected))
        return tensor

    def issue(self, function, *args, **named):
        work = function(*args, group=self.group, async_op=self.asynchronous, **named)
        assert (work is not None) == self.asynchronous
        self.works += [work] if self.asynchronous else []

    def start(self, call):
        self.about = f"{call.__name__}, {self.about}"
        call(self)
        return self

    def verify(self):
        for work in self.works:
            work.wait()
        for index, (memory, expected) in enumerate(self._memories):
            assert_same_bits(memory, expected, f"tensor {index} of {self.about}")


def all_reduce(case):
    case.issue(dist.all_reduce, case.tensor(case.values(case.rank), case.reduced()), case.op)


def all_reduce_coalesced(case):
    counts = enumerate([case.count, 0, 5, case.count // 3])
    tensors = [case.tensor(case.values(case.rank, *part), case.reduced(*part)) for part in counts]
    case.issue(dist.all_reduce_coalesced, tensors, case.op)


def reduce(case):
    tensor = case.tensor(case.values(case.rank), case.reduced() if case.rank == case.root else None)
    case.issue(dist.reduce, tensor, op=case.op, group_dst=case.root)


def reduce_scatter(case):
    counts = case.uneven()
    inputs = [case.tensor(case.values(case.rank, to, counts[to])) for to in case.ranks]
    output = case.tensor(after=case.reduced(case.rank, counts[case.rank]))
    case.issue(dist.reduce_scatter, output, inputs, case.op)


def _scattering(case, count):
    input = case.tensor(torch.cat([case.values(case.rank, to, count) for to in case.ranks]))
    return case.tensor(after=case.reduced(case.rank, count)), input


def reduce_scatter_tensor(case):
    case.issue(reduce_scatter_single, *_scattering(case, case.count), case.op)


def reduce_scatter_coalesced(case):
    with dist._coalescing_manager(case.group, async_ops=case.asynchronous) as manager:
        for count in (case.count, 0, 7):
            reduce_scatter_single(*_scattering(case, count), case.op, case.group)
    case.works.append(manager)


def broadcast(case):
    tensor = case.tensor(case.values(case.rank), case.values(case.root))
    case.issue(dist.broadcast, tensor, group_src=case.root)


def all_gather(case):
    parts = [case.values(rank, 0, count) for rank, count in enumerate(case.uneven())]
    case.issue(dist.all_gather, [case.tensor(after=part) for part in parts], case.tensor(parts[case.rank]))


def _gathering(case, count):
    parts = [case.values(rank, 0, count) for rank in case.ranks]
    return case.tensor(after=torch.cat(parts)), case.tensor(parts[case.rank])


def all_gather_tensor(case):
    case.issue(all_gather_single, *_gathering(case, case.count))


def all_gather_tensor_coalesced(case):
    with dist._coalescing_manager(case.group, torch.device("cpu"), case.asynchronous) as manager:
        for count in (3, case.count, 0):
            all_gather_single(*_gathering(case, count), case.group)
    case.works.append(manager)


def all_gather_coalesced(case):
    parts = [[case.values(rank), case.values(rank, 1, 3)] for rank in case.ranks]
    outputs = [[case.tensor(after=part) for part in row] for row in parts]
    case.issue(dist.all_gather_coalesced, outputs, [case.tensor(part) for part in parts[case.rank]])


def gather(case):
    parts = [case.values(rank, 0, count) for rank, count in enumerate(case.uneven())]
    outputs = [case.tensor(after=part) for part in parts] if case.rank == case.root else None
    case.issue(dist.gather, case.tensor(parts[case.rank]), outputs, group_dst=case.root)


def gather_tensor(case):
    parts = [case.values(rank) for rank in case.ranks]
    output = case.tensor(after=torch.cat(parts)) if case.rank == case.root else None
    case.issue(dist.gather_single, case.tensor(parts[case.rank]), output, group_dst=case.root)


def scatter(case):
    parts = [case.values(rank, 0, count) for rank, count in enumerate(case.uneven())]
    inputs = [case.tensor(part) for part in parts] if case.rank == case.root else None
    case.issue(dist.scatter, case.tensor(after=parts[case.rank]), inputs, group_src=case.root)


def _exchanged(case, counts):
    sent = [case.values(case.rank, to, counts[case.rank][to]) for to in case.ranks]
    return sent, [case.values(source, case.rank, counts[source][case.rank]) for source in case.ranks]


def all_to_all(case):
    sent, received = _exchanged(case, [case.uneven() for _ in case.ranks])
    outputs = [case.tensor(after=part) for part in received]
    case.issue(dist.all_to_all, outputs, [case.tensor(part) for part in sent])


def all_to_all_even(case):
    sent, received = _exchanged(case, [[case.count] * case.size] * case.size)
    output = case.tensor(after=torch.cat(received), flat=True)
    case.issue(dist.all_to_all_single, output, case.tensor(torch.cat(sent), flat=True))


def all_to_all_uneven(case):
    sent, received = _exchanged(case, [case.uneven() for _ in case.ranks])
    output, input = case.tensor(after=torch.cat(received), flat=True), case.tensor(torch.cat(sent), flat=True)
    case.issue(dist.all_to_all_single, output, input, [*map(len, received)], [*map(len, sent)])


def ring(case):
    """With one rank, it sends to itself."""
    left, right = (case.rank - 1) % case.size, (case.rank + 1) % case.size
    sent, received = case.tensor(case.values(case.rank)), case.tensor(after=case.values(left))
    case.works.append(dist.isend(sent, group=case.group, group_dst=right))
    case.works.append(dist.irecv(received, group=case.group, group_src=left))


def relay(case):
    """Blocking sends and receives, from each rank to the next."""
    if case.rank > 0:
        dist.recv(case.tensor(after=case.values(case.rank - 1)), group=case.group, group_src=case.rank - 1)
    if case.rank < case.size - 1:
        dist.send(case.tensor(case.values(case.rank)), group=case.group, group_dst=case.rank + 1)


def batch(case):
    sent, received = _exchanged(case, [case.uneven() for _ in case.ranks])
    calls = [(dist.isend, case.tensor(part), peer) for peer, part in enumerate(sent)]
    calls += [(dist.irecv, case.tensor(after=part), peer) for peer, part in enumerate(received)]
    case.shared.shuffle(calls)
    case.works += dist.batch_isend_irecv(
        [dist.P2POp(call, tensor, group=case.group, group_peer=peer) for call, tensor, peer in calls]
    )


def barrier(case):
    case.issue(dist.barrier)


REDUCTIONS = [
    *(all_reduce, all_reduce_coalesced, reduce),
    *(reduce_scatter, reduce_scatter_tensor, reduce_scatter_coalesced),
]
COPIES = [
    *(broadcast, all_gather, all_gather_tensor, all_gather_tensor_coalesced, all_gather_coalesced),
    *(gather, scatter, all_to_all, all_to_all_even, all_to_all_uneven, ring, relay, batch),
    *([gather_tensor] if hasattr(dist, "gather_single") else []),
]
CALLS = [*REDUCTIONS, *COPIES, barrier]


def run_a_mix(seed, rounds, group=None):
    """Random calls, all issued before any is awaited."""
    shared = random.Random(seed)
    cases = [
        Case(shared.getrandbits(32), shared.choice([1, 60, 3000, 40_000]), group=group).start(call)
        for call in shared.choices(CALLS, k=rounds)
    ]
    for case in reversed(cases):
        case.verify()
