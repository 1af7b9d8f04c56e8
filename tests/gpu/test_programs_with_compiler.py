"""Programs under `torch.compile`. Each job compiles, so they are slow and run in fewer modes."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from program_jobs import SLOW_JOB_LIMIT, TEST_LIMIT, UNCHANGED_SCRIPT
from program_parts import (
    RANKS,
    WIDTH,
    backward,
    batch,
    gradients,
    gradients_alone,
    network,
    numbers,
    summed,
    synchronize,
    whole_batch,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT), pytest.mark.slow_program]


def compiled(target, **options):
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1  # Otherwise each rank starts a process for each core.
    return torch.compile(target, **options)


def compiles_ddp_and_a_collective(rank, device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # Kernels for the CPU take long to build.

    def doubled_sum(tensor):
        return functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) + 1

    total = compiled(doubled_sum, backend=backend, fullgraph=True)(numbers(rank, device))
    assert_close(total, summed(device) * 2 + 1)

    module = network(device)
    model = compiled(DistributedDataParallel(module), backend=backend)
    for _ in range(3):
        backward(model, batch(rank, device))
    found = gradients(module)
    assert_close(found, gradients_alone(network(device), whole_batch(device)), rtol=1e-4, atol=1e-5)
    return {"total": total, "gradients": found}


def test_compiled_ddp_and_a_compiled_collective(programs):
    programs.compare(compiles_ddp_and_a_collective, modes=UNCHANGED_SCRIPT, limit=SLOW_JOB_LIMIT)


def has_recorded_a_graph(device):
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(device.index, create_if_none_exists=False)
    return manager is not None and any(True for _ in manager.get_roots())


def replays_a_compiled_collective(rank, device):
    def step(inputs, weight):
        """Only products, for which the compiler has no kernel to build."""
        return functional.all_reduce(inputs @ weight, "sum", dist.group.WORLD) @ weight

    weight = batch(0, device).repeat(WIDTH // 4, 1)
    expected = sum(batch(source, device) for source in RANKS) @ weight @ weight
    replayed = compiled(step, mode="reduce-overhead", fullgraph=True)
    results = []
    for factor in range(1, 5):  # The first call warms up, the second records, and the others replay.
        torch.compiler.cudagraph_mark_step_begin()
        results.append(replayed(batch(rank, device) * factor, weight).clone())
        assert_close(results[-1], expected * factor, rtol=1e-4, atol=1e-3)
    assert device.type != "cuda" or has_recorded_a_graph(device)
    # NCCL does not destroy a communicator that a graph still uses.
    synchronize(device)
    del replayed
    torch.compiler.reset()
    gc.collect()
    return {"results": results}


def test_a_collective_under_reduce_overhead(programs):
    programs.compare(replays_a_compiled_collective, modes=UNCHANGED_SCRIPT, limit=SLOW_JOB_LIMIT)
