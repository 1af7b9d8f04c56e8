"""A CollectiveError keeps its type on the way through autograd and DDP's C++."""

import pytest
import torch
import torch.distributed as dist
from c10d.frameworks.gloo_twin import batch, mesh_of, network, train
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hangless

pytestmark = pytest.mark.ranks(3)


def ddp(group, **options):
    return DistributedDataParallel(network(), process_group=group, bucket_cap_mb=0.001, **options)


def hooked(hook, state=lambda group: group):
    def make(group):
        model = ddp(group)
        model.register_comm_hook(state(group), hook)
        return model

    return make


def method_hook(group, bucket):
    return group.allreduce([bucket.buffer()]).get_future().then(lambda done: done.value()[0])


def careless_hook(group, bucket):
    """It never looks at the outcome."""
    return (
        dist.all_reduce(bucket.buffer(), group=group, async_op=True)
        .get_future()
        .then(lambda _: bucket.buffer())
    )


def built_in(group):
    model = ddp(group)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    return model


def power_sgd_state(group):
    return powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=1)


def fsdp(group):
    model = network()
    fully_shard(model[0], mesh=mesh_of(group))
    return fully_shard(model, mesh=mesh_of(group))


# How to make the model, and the steps that succeed first.
MODELS = {
    "default": (ddp, 2),
    "first step": (ddp, 0),
    "built-in hook": (built_in, 2),
    "python hook": (hooked(default_hooks.fp16_compress_hook), 2),
    "method hook": (hooked(method_hook), 2),
    "careless hook": (hooked(careless_hook), 2),
    "power sgd": (hooked(powerSGD_hook.powerSGD_hook, power_sgd_state), 3),
    "static graph": (lambda group: ddp(group, static_graph=True), 0),
    "unused parameters": (lambda group: ddp(group, find_unused_parameters=True), 2),
    "fsdp": (fsdp, 1),
}


def fail_in_backward(name, fault, cause):
    make, steps = MODELS[name]
    group = dist.new_group()
    model = make(group)
    train(model, steps)
    loss = model(batch(9)).sum()
    dist.barrier()
    with pytest.raises(hangless.CollectiveError) as caught:
        fault(group, loss) if dist.get_rank() == 2 else loss.backward()
    assert (caught.value.verdict.cause, caught.value.verdict.culprits) == (cause, (2,)), name
    dist.barrier()


def wrong_call(group, loss):
    dist.barrier(group)


def abort_first(group, loss):
    hangless.abort(group)
    loss.backward()


@pytest.mark.integration
def test_a_mismatch():
    for name in MODELS:
        fail_in_backward(name, wrong_call, "mismatch")


def test_an_abort():
    for name in MODELS:
        fail_in_backward(name, abort_first, "aborted")


def test_a_failure_in_a_call_that_a_callback_makes():
    group = dist.new_group()

    def hook(_, bucket):
        def second(_):
            call = (
                dist.barrier
                if dist.get_rank() == 2
                else lambda **named: dist.all_reduce(torch.ones(1), **named)
            )
            call(group=group, async_op=True).get_future().wait()
            return bucket.buffer()

        return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future().then(second)

    with pytest.raises(hangless.CollectiveError) as caught:
        train(hooked(hook)(group))
    assert caught.value.verdict.culprits == (2,)
