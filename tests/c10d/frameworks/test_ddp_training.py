"""DDP, with its options, hooks and ZeRO, trains as it does on Gloo."""

import pytest
import torch
import torch.distributed as dist
from c10d.frameworks.gloo_twin import WIDTH, batch, network, same_as_on_gloo, train
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ranks(3)
SMALL_BUCKETS = 0.001


def ddp(module, group, **options):
    return DistributedDataParallel(module, process_group=group, bucket_cap_mb=SMALL_BUCKETS, **options)


def trained(model, *args, **named):
    return train(model, *args, **named), model.state_dict()


@pytest.mark.integration
@pytest.mark.parametrize("option", ["init_sync", "gradient_as_bucket_view", "static_graph"])
def test_training(option):
    def run(group):
        module = nn.Sequential(nn.BatchNorm1d(WIDTH), network(seed=dist.get_rank()))
        return trained(ddp(module, group, **{option: True}))

    same_as_on_gloo(run)


def test_equals_one_process_on_the_whole_batch():
    model, alone = ddp(network(), None), network()
    train(model)
    train(alone, data=lambda step: torch.cat([batch(step, rank) for rank in range(3)]))
    torch.testing.assert_close(model.module.state_dict(), alone.state_dict())


@pytest.mark.parametrize(("name", "rounding"), [("allreduce", 1e-6), ("fp16_compress", 5e-4)])
def test_hooks(name, rounding):
    def run(group):
        model = ddp(network(), group)
        model.register_comm_hook(group, getattr(default_hooks, f"{name}_hook"))
        return trained(model)

    same_as_on_gloo(run, rtol=0, atol=rounding)


def test_bfloat16_hook():
    def hook(group, bucket):
        """DDP refuses a hook by that one's name unless there is NCCL."""
        return default_hooks.bf16_compress_hook(group, bucket)

    def run(group):
        model = ddp(network(), group)
        model.register_comm_hook(group, hook)
        return trained(model)

    same_as_on_gloo(run, rtol=0, atol=4e-3)


def test_built_in_hook():
    def run(group):
        model = ddp(network(), group)
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        return trained(model)

    same_as_on_gloo(run)


@pytest.mark.integration
def test_power_sgd_with_several_buckets():
    def run(group):
        buckets = set()

        def counting(state, bucket):
            buckets.add(bucket.index())
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            if group is not dist.group.WORLD:
                future.wait()  # On Gloo the callbacks of two buckets would race.
            return future

        model = ddp(network(), group)
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, counting)
        result = trained(model, 8)
        assert len(buckets) > 1
        return result

    same_as_on_gloo(run, rtol=1e-4, atol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "zero"])
def test_join_with_uneven_inputs(sharded):
    def run(group):
        model = ddp(nn.Sequential(nn.BatchNorm1d(WIDTH), network()), group)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.1, momentum=0.9)
        with Join([model, zero] if sharded else [model]):
            losses = train(model, [2, 5, 3][dist.get_rank()], zero if sharded else None)
        return losses, model.state_dict()

    same_as_on_gloo(run)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(network(seed) for seed in range(4))

    def forward(self, x):
        return self.branches[dist.get_rank()](x)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_unused_parameters(option):
    same_as_on_gloo(lambda group: trained(ddp(Branches(), group, **{option: True})))


@pytest.mark.integration
@pytest.mark.filterwarnings("error")
def test_sparse_gradients():
    def run(group):
        model = ddp(nn.Sequential(nn.Embedding(20, WIDTH, sparse=True), network()), group)
        result = trained(model, data=lambda step: (batch(step).abs() * 5).long().clamp(max=19)[:, :2])
        assert model.module[0].weight.grad.is_sparse
        return result

    same_as_on_gloo(run)


def test_no_sync():
    def run(group):
        model = ddp(network(), group)
        with model.no_sync():
            model(batch(0)).sum().backward()
        local = [parameter.grad.clone() for parameter in model.parameters()]
        model(batch(1)).sum().backward()
        return local, [parameter.grad for parameter in model.parameters()]

    same_as_on_gloo(run)


def test_channels_last():
    def run(group):
        model = ddp(nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last), group)
        return trained(model, data=lambda step: batch(step).view(6, 4, 2, 2) / 4)

    same_as_on_gloo(run)


@pytest.mark.parametrize("as_views", [False, True])
def test_zero(as_views):
    def run(group):
        model = ddp(network(), group)
        zero = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, group, as_views, lr=0.1, momentum=0.9
        )
        result = trained(model, optimizer=zero)
        zero.consolidate_state_dict(to=1)
        return result, zero.state_dict()["state"] if dist.get_rank() == 1 else {}

    same_as_on_gloo(run)


@pytest.mark.filterwarnings("ignore:When period is 1")
def test_model_averaging():
    def run(group):
        model = network()
        train(model)
        PeriodicModelAverager(period=1, process_group=group).average_parameters(model.parameters())
        return model.state_dict()

    same_as_on_gloo(run)
