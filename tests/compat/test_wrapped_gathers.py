"""Another library may have wrapped the backward passes that hangless patches."""

import torch.distributed as dist


def wraps_first(rank, world_size, init_method):
    from torch.distributed.nn.functional import _AllGather

    original = _AllGather.backward
    _AllGather.backward = staticmethod(wrapper := lambda *args: original(*args))
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    dist.destroy_process_group()
    return _AllGather.backward is wrapper


def test_its_wrapper_is_left_alone(jobs):
    assert jobs.succeed(wraps_first, 1, timeout=None) == [True]
