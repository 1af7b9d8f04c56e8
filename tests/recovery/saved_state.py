"""A state with every kind of value that a snapshot can hold. As a script, it writes a sample of the format.

A sample is never regenerated. A new version of the format gets a new folder:
`python saved_state.py samples/vN`.
"""

import dataclasses
import enum
import mmap
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hangless.recovery.keeper._folder import SnapshotFolder
from hangless.recovery.keeper._slots import SnapshotId
from hangless.recovery.state._layout import Layout
from hangless.recovery.state._objects import Objects


class Phase(enum.Enum):
    WARM_UP = "warm-up"


class Point(NamedTuple):
    x: int
    y: object


@dataclasses.dataclass(frozen=True)
class Cursor:
    shard: str
    offsets: list


class Holder:
    """An object whose state is any value."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, state):
        self.value = state


def every_kind():
    grid = torch.arange(24.0).view(1, 2, 3, 4)
    return {
        "plain": [None, True, -(2**80), 0.1, -0.0, float("inf"), "caf\xe9 \udce9", 1 + 2j, range(1, 9, 2)],
        "containers": [(), (1, [2]), {3}, frozenset({4}), deque([5], 3), torch.Size([6]), b"", b"\x00\xff"],
        "mappings": [
            {1: "a", "1": "b", (2, 3): None},
            OrderedDict(z=1, a=2),
            Counter([7, 7]),
            defaultdict(list),
        ],
        "classes": [
            Phase.WARM_UP,
            Point(1, grid[0, 0]),
            Cursor("a", [1]),
            torch.bfloat16,
            torch.device("cpu"),
        ],
        "path": Path("data/shard-1"),
        "numpy": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(0.5), np.array(3), np.array(["ab"])],
        "dtypes": [
            grid.to(dtype)
            for dtype in (
                torch.bool,
                torch.int8,
                torch.bfloat16,
                torch.float64,
                torch.complex128,
                torch.uint16,
            )
        ],
        "shapes": [
            torch.tensor(1),
            torch.empty(0, 3),
            grid.to(memory_format=torch.channels_last),
            grid[..., ::2],
        ],
        "sparse": torch.eye(2).to_sparse(),
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
    }


def trained(steps):
    """A model, its optimizer and a `Holder`. Its arithmetic is exact, so every machine gets the same bits."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
    model[0].weight.data.fill_(0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    return {"model": model, "optimizer": optimizer, "other": Holder(every_kind() if steps else None)}


def snapshot_of(objects):
    state = Objects(objects).state()
    layout = Layout(state.tensors, state.tree)
    memory = mmap.mmap(-1, layout.size)
    for place, tensor in zip(layout.prepare(memory), state.tensors.values(), strict=True):
        place.copy_(tensor)
    layout.write_tree(memory, state.tree)
    return memory


def write_sample(root):
    folder = SnapshotFolder(root)
    folder.prepare()
    snapshot = SnapshotId(3, False, "0a1b2c3d", "4e5f6a7b")
    torch.manual_seed(1)
    folder.write_part(snapshot, 0, [snapshot_of(trained(3))[:]])
    folder.complete(snapshot, 1)


if __name__ == "__main__":
    import saved_state  # So that the classes are saved under this module's name.

    saved_state.write_sample(Path(sys.argv[1]))
