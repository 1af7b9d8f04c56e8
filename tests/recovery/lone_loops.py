"""Runs a `SnapshotTaker` without a launcher, so that a test sees each snapshot and each answer."""

import mmap

import torch

from hangless import _native
from hangless.recovery._messages import Plan
from hangless.recovery.state._layout import TREE, tensors_in


class Keeper:
    """Always has a plan, and looks at the slot at the moment of the answer."""

    def __init__(self, look=torch.clone):
        """`look` makes what is kept of each tensor."""
        self.slots = [_native.memfd("test") for _ in range(2)]
        self.first_step = 0
        self.answers = []
        self.snapshots = {}
        """The valid ones, by their steps."""
        self._look = look

    def plan(self, timeout=0.0):
        return Plan(len(self.snapshots) % 2, self.first_step)

    def reserve(self, size):
        return True

    def answer(self, taken):
        self.answers.append(taken)
        if taken.size:
            tensors = tensors_in(mmap.mmap(self.slots[self.plan().slot], taken.size))
            del tensors[TREE]
            self.snapshots[taken.step] = {name: self._look(each) for name, each in tensors.items()}


def steps_of(taker, total):
    """Yields the steps, with the calls that `hangless.steps` makes between them."""
    taker.begin(0)
    for step in range(total):
        if step:
            taker.before_step(step)
        yield step
    taker.at_end(total, is_over=False)
