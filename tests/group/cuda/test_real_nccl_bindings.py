"""What can be checked against torch's real NCCL backend without a GPU."""

import copy
import ctypes
import re
import subprocess
import sys
import types
import weakref
from pathlib import Path

import cuda_double
import nccl_double
import pytest
import torch
import torch.distributed as dist

from hangless.c10d._process_group import _CudaBackend
from hangless.compat import _graphs, _libraries, _nccl

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not dist.is_nccl_available(), reason="this build of torch has no NCCL"),
]


def test_the_backend_has_what_we_use():
    used = {"abort", "shutdown", "get_error", "eager_connect_single_device", "perform_nocolor_split"}
    used |= {"options", "bound_device_id", "rank", "size", "mem_allocator", "allocate_tensor", "_comm_ptr"}
    assert used | {"split" if _nccl._is_rewritten() else "comm_split_count"} <= set(
        dir(dist.ProcessGroupNCCL)
    )
    assert _nccl._is_rewritten() == (torch.__version__ >= "2.16")
    assert {"wait", "is_completed", "get_future", "get_future_result", "result"} <= set(dir(dist.Work))
    assert set(nccl_double.ErrorType.__members__) <= set(torch._C._distributed_c10d.ErrorType.__members__)
    assert torch._C._cuda_getCurrentRawStream and torch._C._cuda_hasPrimaryContext and dist.Store.clone


def test_nccls_revoke_is_found_and_accepts_a_null_communicator():
    revoke = _libraries.function("ncclCommRevoke", may_block=True)
    assert revoke(ctypes.c_void_p(None), 0) == 0
    assert _libraries.function("ncclCommNoSuchFunction", may_block=True) is None


def test_cudas_exchange_of_capture_modes_is_found():
    assert _libraries.function("cudaThreadExchangeStreamCaptureMode", may_block=False)


def test_the_capture_modes_have_the_numbers_in_cudas_header():
    header = next(Path(torch.__path__[0]).parent.glob("nvidia/*/include/driver_types.h"), None)
    if header is None:
        pytest.skip("CUDA's headers are not installed")
    numbers = dict(re.findall(r"cudaStreamCaptureMode(\w+)\s*=\s*(\d+)", header.read_text()))
    assert int(numbers["Relaxed"]) == _graphs._RELAXED_MODE == cuda_double.RELAXED_MODE
    assert int(numbers["Global"]) == cuda_double.GLOBAL_MODE


def test_a_handle_can_be_weakly_referenced_and_frees_its_outputs_when_dropped():
    # Python sees NCCL's handles as plain `Work` objects, like this one. It needs no GPU and no group.
    future, tensor = torch.futures.Future(), torch.zeros(1)
    future.set_result([tensor])
    work = torch._C._distributed_c10d._create_work_from_future(future)
    assert type(work) is dist.Work
    weak_work, weak_tensor = weakref.ref(work), weakref.ref(tensor)
    del future, tensor
    assert weak_work() is work and weak_tensor() is not None
    del work
    assert weak_work() is None and weak_tensor() is None


def test_a_graph_takes_attributes_and_can_be_a_key():
    graph_class = torch.cuda.CUDAGraph  # An instance would need a GPU.
    assert graph_class.__dictoffset__ and graph_class.__weakrefoffset__
    assert graph_class.__hash__ is object.__hash__
    assert {"capture_begin", "capture_end", "replay"} <= set(vars(graph_class))


def test_communicators_block_unless_the_options_say_otherwise():
    options = dist.ProcessGroupNCCL.Options()
    nccl = _nccl.Nccl(None, types.SimpleNamespace(options=options))
    assert not _nccl.is_nonblocking(nccl)
    options.config.blocking = 0
    assert _nccl.is_nonblocking(nccl)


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
