"""The gathers of `torch.distributed.nn`, whose backward passes depend on the backend's name."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch, torch.distributed as dist
if sys.argv[1] == "before":
    import torch.distributed.nn.functional
dist.init_process_group("hangless", store=dist.HashStore(), rank=0, world_size=1)
assert ("torch.distributed.nn" in sys.modules) == (sys.argv[1] == "before")
from torch.distributed.nn.functional import _all_gather_base, all_gather

leaf = torch.ones(2, requires_grad=True)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    (_all_gather_base(torch.empty(2), leaf) * torch.tensor([1.0, 2.0])).sum().backward()
    (all_gather(leaf)[0] * 10).sum().backward()
assert leaf.grad.tolist() == [11, 12], leaf.grad
calls = [event.name for event in profile.events() if event.name.startswith("hangless:")]
assert calls == ["hangless:all_gather", "hangless:reduce_scatter"] * 2, calls

try:
    (_all_gather_base(torch.empty(2), leaf, dist.new_group(backend="gloo")) * 2).sum().backward()
except RuntimeError as error:
    print(error)
dist.destroy_process_group()
"""


@pytest.mark.integration
@pytest.mark.parametrize("imported", ["before", "after"])
def test_they_take_nccls_path_on_our_groups_and_their_own_on_others(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("HANGLESS_DIR", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, imported], capture_output=True, text=True, timeout=100
    )
    assert (run.returncode, run.stdout) == (0, "Backend not supported!\n"), run.stderr
