"""`hangless run --idle-timeout`, and what `hangless explain` says afterwards."""

from command_line import invoke_json, run_forked

SCRIPT = """\
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.destroy_process_group()
if rank == 1:
    time.sleep(600)
os._exit(0)
"""


def test_a_last_rank_that_never_exits_is_named_and_ended(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = ["run", *loopback, "--nproc-per-node=2", "--idle-timeout=1", "train.py"]
    env = {"HANGLESS_DIR": str(tmp_path / "jobs"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = run_forked(tmp_path, words, env, {})
    assert result.returncode == 1, result.stderr

    explained = invoke_json("explain", tmp_path / "jobs", status=1)
    assert (explained["cause"], explained["culprits"]) == ("absent", [1])
    assert "train.py:6 in <module>" in explained["message"]
    assert result.stderr.count(explained["message"]) == 1, result.stderr
