"""What can be checked against torch's real NCCL backend without a GPU."""

import copy
import subprocess
import sys

import nccl_double
import pytest
import torch
import torch.distributed as dist

from hangless.c10d._process_group import _CudaBackend
from hangless.compat import _nccl

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not dist.is_nccl_available(), reason="this build of torch has no NCCL"),
]


def test_the_backend_has_what_we_use():
    used = {"abort", "shutdown", "get_error", "eager_connect_single_device", "perform_nocolor_split"}
    used |= {"options", "bound_device_id", "rank", "size", "mem_allocator", "allocate_tensor"}
    assert used | {"split" if _nccl._is_rewritten() else "comm_split_count"} <= set(
        dir(dist.ProcessGroupNCCL)
    )
    assert _nccl._is_rewritten() == (torch.__version__ >= "2.16")
    assert {"wait", "is_completed", "get_future", "get_future_result", "result"} <= set(dir(dist.Work))
    assert set(nccl_double.ErrorType.__members__) <= set(torch._C._distributed_c10d.ErrorType.__members__)
    assert torch._C._cuda_getCurrentRawStream and dist.Store.clone


def test_options_are_copied_whole():
    given = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    given.config.max_ctas = 4
    before = copy.copy(given)._timeout
    options = _nccl.options_for(given, _nccl.GroupNames("name", "description", (3, 1)))
    options.config.min_ctas, options.split_color = 2, 1
    assert options.is_high_priority_stream and options.config.max_ctas == 4
    assert (options._timeout, options.global_ranks_in_group) == (_nccl.NO_TIMEOUT, [3, 1])
    assert (given._timeout, given.group_name) == (before, "") and given.config.min_ctas != 2


def test_nothing_that_a_python_backend_inherits_hides_nccls_own():
    base = torch._C._distributed_c10d.Backend
    inherited = {
        name
        for name in dir(dist.ProcessGroupNCCL)
        if not name.startswith("__")
        and next((k for k in _CudaBackend.__mro__ if name in vars(k)), None) is base
    }
    # To reconfigure, shrink or split behind our back would leave the ledger wrong.
    harmless = {"rank", "size", "Options", "_pybind11_conduit_v1_", "_set_group_uid", "bound_device_id"}
    harmless |= {"split", "merge", "shrink", "reconfigure", "get_reconfigure_handle", "supports_reconfigure"}
    harmless |= {"_start_time_estimate", "_end_time_estimate", "_supports_time_estimate"}
    harmless |= {
        "_add_ephemeral_timeout",
        "supports_abort_hooks",
        "register_abort_hook",
        "unregister_abort_hook",
    }
    assert inherited <= harmless


_MAKE = """
import os, torch, torch.distributed as dist
from hangless.compat import _nccl
nccl = _nccl.new_nccl(dist.HashStore(), 0, _nccl.GroupNames("name", "description", (0, 1)), None, 0)
print(nccl.backend.bound_device_id, repr(_nccl.error_of(nccl)), nccl.group.group_name, flush=True)
try:
    _nccl.connect(nccl, 0)
except RuntimeError as error:
    print("tried to connect", flush=True)
os._exit(0)
"""


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the older backend cannot be made without a GPU")
def test_the_rewritten_backend_touches_the_gpu_only_when_asked_to_connect():
    env = {"CUDA_VISIBLE_DEVICES": "", "NCCL_SOCKET_IFNAME": "lo"}
    ran = subprocess.run([sys.executable, "-c", _MAKE], env=env, capture_output=True, text=True, timeout=60)
    assert ran.stdout == "cuda:0 '' name\ntried to connect\n", ran.stderr
