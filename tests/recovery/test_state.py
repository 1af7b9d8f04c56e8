"""A state comes out of a snapshot as it went in, and every released format opens whole."""

import itertools
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from saved_state import Holder, every_kind, snapshot_of, trained
from torchdata.stateful_dataloader import StatefulDataLoader

from hangless.recovery._messages import UnusableSnapshotError
from hangless.recovery.keeper import _folder
from hangless.recovery.loop._restore import _checked_file
from hangless.recovery.state import _layout
from hangless.recovery.state._generators import restore_generators
from hangless.recovery.state._objects import Objects

pytestmark = pytest.mark.integration
SAMPLES = Path(__file__).parent / "samples"


def described(value):
    """A form of the value that is equal only for the same types, order, bits and memory format."""
    if isinstance(value, torch.Tensor):
        is_channels_last = value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last)
        return value.dtype, value.layout, value.shape, is_channels_last, value.to_dense().tolist()
    if isinstance(value, dict):
        return (
            type(value),
            [(key, described(each)) for key, each in value.items()],
            getattr(value, "__dict__", 0),
        )
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return type(value), repr(value)


def states_of(objects):
    return described({name: each.state_dict() for name, each in objects.items()})


def test_every_kind_of_value_comes_back_and_shares_no_memory_with_the_snapshot():
    saved, fresh = trained(3), trained(0)
    memory = snapshot_of(saved)
    Objects(fresh).restore(memory)
    memory[:] = bytes(len(memory))
    assert states_of(fresh) == states_of(saved)


def test_a_snapshot_is_a_safetensors_file_with_tensors_under_their_own_names():
    objects = trained(3)
    tensors = safetensors.torch.load(snapshot_of(objects)[:])
    assert torch.equal(tensors["model.0.weight"], objects["model"][0].weight)
    assert tensors["optimizer.state.0.momentum_buffer"].tolist() == [[1.75, 1.75], [1.75, 1.75]]


def test_tied_weights_are_stored_once():
    layer = torch.nn.Linear(512, 512)
    assert len(snapshot_of({"model": torch.nn.Sequential(layer, layer)})) < 1.1 * layer.weight.nbytes


def test_a_mapped_array_comes_back_as_an_array(tmp_path):
    mapped = np.memmap(tmp_path / "tokens", np.int16, "w+", shape=3)
    mapped[:] = 1, 2, 3
    holder = Holder()
    Objects({"other": holder}).restore(snapshot_of({"other": Holder(mapped)}))
    assert holder.value.tolist() == [1, 2, 3]


def test_an_optimizers_state_keeps_a_dtype_that_its_parameter_does_not_have():
    saved, fresh = (torch.optim.SGD([torch.ones(1, dtype=torch.bfloat16)]) for _ in range(2))
    saved.state[saved.param_groups[0]["params"][0]]["master"] = torch.tensor([1.001])
    Objects({"optimizer": fresh}).restore(snapshot_of({"optimizer": saved}))
    assert states_of({"optimizer": fresh}) == states_of({"optimizer": saved})


class Observer(torch.nn.Module):
    """Like torch's observers for quantization, it takes the shape of its buffer from what it loads."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("scale", torch.arange(size))

    def _load_from_state_dict(self, state, prefix, *args):
        self.scale.resize_(state[f"{prefix}scale"].shape)
        super()._load_from_state_dict(state, prefix, *args)


def test_a_buffer_may_change_its_shape_in_training():
    fresh = Observer(1)
    Objects({"model": fresh}).restore(snapshot_of({"model": Observer(3)}))
    assert fresh.scale.tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("taken", [2, 4, 6], ids=["in the first epoch", "at its end", "in the second"])
def test_a_loader_goes_on_in_the_order_of_its_samplers_epoch(taken):
    def start():
        sampler = torch.utils.data.DistributedSampler(range(16), num_replicas=2, rank=1)
        loader = StatefulDataLoader(range(16), batch_size=2, sampler=sampler)

        def batches():
            while True:
                yield from (batch.tolist() for batch in loader)
                sampler.set_epoch(sampler.epoch + 1)

        return {"loader": loader}, batches()

    saved, batches = start()
    list(itertools.islice(batches, taken))
    fresh, resumed = start()
    Objects(fresh).restore(snapshot_of(saved))
    assert list(itertools.islice(resumed, 9)) == list(itertools.islice(batches, 9))


def trains_on_with_zero(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def start():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
            schedule.step()
        return optimizer.param_groups[0]["lr"], model.weight.tolist(), model.bias.tolist()

    saved, fresh = start(), start()
    train(**saved)
    Objects(fresh).restore(snapshot_of(saved))
    return train(**fresh), train(**saved)


@pytest.mark.uses_dynamo
def test_a_zero_redundancy_optimizer_keeps_its_shard_and_its_learning_rate(jobs):
    for resumed, expected in jobs.succeed(trains_on_with_zero, 2):
        assert resumed == expected


def one_rank_reads_after_an_evaluation(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    objects = Objects({"model": model})
    with torch.no_grad():
        model(torch.ones(1, 4))
    objects.between_steps()
    if rank == 0:
        objects.state()
    model(torch.ones(1, 4)).sum().backward()
    return model.bias.grad.to_local().tolist()


@pytest.mark.uses_dynamo
def test_with_fsdp_a_snapshot_on_one_rank_does_not_change_its_calls(jobs):
    assert jobs.succeed(one_rank_reads_after_an_evaluation, 2) == [[1.0, 1.0]] * 2


def draw():
    return torch.rand(1).item(), np.random.standard_normal(), random.gauss(0, 1)


def test_the_generators_come_back_with_their_cached_numbers():
    draw()  # Numpy and `random` each keep the second of two normal numbers.
    memory = snapshot_of({})
    expected = draw()
    restore_generators(Objects({}).restore(memory))
    assert draw() == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"hooks": [print]}, "other.hooks.0, which is a builtins.builtin_function_or_method"),
        (np.array([None]), "other, which is a numpy.ndarray"),
        (np.ma.masked_array([1]), "other, which is a numpy.ma"),
        (torch.empty(1, device="meta"), "other: it is neither a dense nor a sparse COO tensor"),
    ],
)
def test_a_value_that_would_need_a_pickle_is_refused_by_its_path(value, message):
    with pytest.raises(TypeError, match=re.escape(f"hangless.steps cannot save {message}")):
        snapshot_of({"other": Holder(value)})


@pytest.mark.parametrize("name", [b"antigravity:Phase", b"subprocess:Popen "])
def test_a_snapshot_can_neither_import_a_module_nor_call_just_any_class(name):
    memory = snapshot_of({"other": Holder(every_kind())})
    at = memory.find(b'"saved_state:Phase"')
    memory[at : at + 19] = (b'"%s"' % name.strip()).ljust(19)
    with pytest.raises(UnusableSnapshotError, match="which this program does not have"):
        Objects({"other": Holder()}).restore(memory)
    assert "antigravity" not in sys.modules


def with_adam(objects):
    return objects | {"optimizer": torch.optim.Adam(objects["model"].parameters())}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_adam, "its optimizer is SGD of 3 tensors, and this one is Adam of 3 tensors"),
        (lambda objects: objects | {"more": Holder()}, "but steps was given model, optimizer, other, more"),
        (
            lambda objects: objects | {"model": objects["model"][:1]},
            'model says: Unexpected key(s) in state_dict: "1.weight"',
        ),
        (
            lambda objects: objects | {"model": objects["model"].half()},
            "float32[2, 2] there, and float16[2, 2] here",
        ),
    ],
    ids=["optimizer", "names", "layers", "dtype"],
)
def test_the_snapshot_of_another_model_is_refused(change, message):
    with pytest.raises(UnusableSnapshotError, match=re.escape(message)):
        Objects(change(trained(0))).restore(snapshot_of(trained(3)))


def test_each_version_of_the_format_has_a_sample():
    assert _layout.VERSION == _folder.VERSION
    assert {f"v{number}" for number in range(1, _layout.VERSION + 1)} <= {
        path.name for path in SAMPLES.iterdir()
    }


def test_the_sample_of_version_1_opens_whole():
    start = _folder.SnapshotFolder(SAMPLES / "v1").newest(1).start_of(0)
    memory = _checked_file(Path(start.path.decode()), start)
    fresh, expected = trained(0), trained(3)
    generators = Objects(fresh).restore(memory)
    assert start.step == 3
    for objects in (fresh, expected):  # Versions of torch differ in the settings that an optimizer lists.
        objects["optimizer"] = Holder(objects["optimizer"].state_dict()["state"])
    assert states_of(fresh) == states_of(expected)
    assert generators.keys() == {"torch", "cuda", "numpy", "random"}
    restore_generators(generators)
