"""Snapshots in a folder: when they are written, and that a next run goes on from one or leaves it alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from command_line import run_forked
from counting_jobs import notices, run_script, write_script
from launched import FORKED, LOOPBACK
from safetensors.torch import load_file
from waiting import until

from hangless.recovery._messages import UnusableSnapshotError
from hangless.recovery.keeper._folder import SnapshotFolder
from hangless.recovery.keeper._slots import SnapshotId

LOOP = """
first = None
for step in hangless.steps(int(os.environ.get("TOTAL", 8)), model=model):
    first = step if first is None else first
    work()
    if step == 4 and first == 0:
        {fault}
meet()
say("from", first, "count", count())
"""
HEALTHY = LOOP.format(fault="pass")
KEPT = "--snapshot-dir=kept"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_with_constants(folder, script, constants, every=1):
    """Runs it with a folder, in a launcher in which these dotted names have other values."""
    words = ["run", *LOOPBACK, "--nproc-per-node=2", *FORKED, KEPT, write_script(folder, script, every)]
    env = {"HANGLESS_DIR": str(folder / "jobs"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run_forked(folder, words, env, constants)


def the_snapshot(folder):
    [snapshot] = (folder / "kept").iterdir()
    return snapshot


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("die() if rank == 1 else None", 1),
        ("rank or os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)", 143),
    ],
    ids=["restarts run out", "SIGTERM"],
)
def test_the_newest_snapshot_is_saved_and_the_next_run_goes_on_from_it(tmp_path, fault, status):
    script = LOOP.format(fault=fault)
    ended = run_script(tmp_path, script, KEPT)
    assert ended.returncode == status, ended.stderr
    assert f"the snapshot of step 4 is saved in {tmp_path / 'kept'}" in notices(ended)
    snapshot = the_snapshot(tmp_path)
    assert sorted(path.name for path in snapshot.iterdir()) == [
        "manifest.json",
        "rank-0.safetensors",
        "rank-1.safetensors",
    ]
    assert load_file(snapshot / "rank-1.safetensors")["model.weight"].tolist() == [[4.0]]

    ended = run_script(tmp_path, script, KEPT)
    assert (ended.returncode, ended.stdout) == (0, "from 4 count 8\n"), ended.stderr
    assert notices(ended)[0] == f"going on from step 4, with the snapshot {snapshot}"
    assert the_snapshot(tmp_path).name.startswith("step-8-")

    assert run_script(tmp_path, script, KEPT).stdout == "from None count 8\n"


def test_snapshots_are_saved_now_and_then(tmp_path):
    script = """
import glob
for step in hangless.steps(10**9, model=model):
    is_saved = torch.tensor(len(glob.glob("kept/step-[1-9][0-9]*-*/manifest.json")))
    dist.all_reduce(is_saved)
    if is_saved:
        break
"""
    ended = run_with_constants(tmp_path, script, {"hangless.recovery.keeper._disk._SAVE_INTERVAL": 0})
    assert ended.returncode == 0, ended.stderr
    assert (the_snapshot(tmp_path) / "manifest.json").exists()  # The older ones are gone.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    assert run_script(folder, HEALTHY, KEPT).returncode == 0
    return folder / "kept"


def flip_a_bit(snapshot):
    data = bytearray((snapshot / "rank-1.safetensors").read_bytes())
    data[-1] ^= 1
    (snapshot / "rank-1.safetensors").write_bytes(data)


def change_manifest(snapshot, **fields):
    path = snapshot / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


UNUSABLE = {
    "a flipped bit": (flip_a_bit, "", 2, "it is damaged: rank-1.safetensors does not have the checksum"),
    "a short file": (lambda at: os.truncate(at / "rank-0.safetensors", 10), "", 2, "has 10 bytes"),
    "a lost file": (
        lambda at: (at / "rank-1.safetensors").unlink(),
        "",
        2,
        "rank-1.safetensors cannot be read",
    ),
    "a cut manifest": (
        lambda at: os.truncate(at / "manifest.json", 30),
        "",
        2,
        "manifest.json cannot be read",
    ),
    "a newer format": (lambda at: change_manifest(at, version=99), "", 2, "needs a newer hangless"),
    "another world size": (None, "", 3, "it belongs to a world size of 2, and this job's is 3"),
    "another model": (
        None,
        "model = torch.nn.Linear(1, 2)",
        2,
        "another model: model.weight is float32[1, 1] there, and float32[2, 1] here",
    ),
    "a shorter loop": (None, "os.environ['TOTAL'] = '3'", 2, "it is at step 8, and this loop ends at 3"),
}


@pytest.mark.parametrize(("damage", "change", "ranks", "message"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_snapshot_gets_a_clear_error_and_is_left_alone(
    saved, tmp_path, damage, change, ranks, message
):
    shutil.copytree(saved, tmp_path / "kept")
    if damage:
        damage(the_snapshot(tmp_path))
    before = contents(tmp_path / "kept")
    script = f"os.environ['TOTAL'] = '20'\n{change}{HEALTHY}"
    ended = run_script(tmp_path, script, KEPT, ranks=ranks, restarts=3)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert message in notices(ended)[-1]
    assert "starting the ranks again" not in ended.stderr
    assert contents(tmp_path / "kept") == before


def test_a_folder_that_cannot_be_made_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "kept").touch()
    ended = run_script(tmp_path, HEALTHY, KEPT, restarts=3)
    assert ended.returncode == 1
    assert notices(ended)[-1].startswith("snapshot_dir cannot be used: ")


def test_a_disk_that_fails_later_costs_a_warning(tmp_path):
    ended = run_script(tmp_path, LOOP.format(fault="rank or (os.rmdir('kept'), open('kept', 'w'))"), KEPT)
    assert (ended.returncode, ended.stdout) == (0, "from 0 count 8\n")
    assert "the snapshot of step 8 could not be saved" in notices(ended)[-1]


def save(folder, snapshot, ranks=(0, 1)):
    for rank in ranks:
        folder.write_part(snapshot, rank, [b"data"])
    return folder.complete(snapshot, 2)


def test_a_snapshot_counts_only_when_whole_and_the_one_before_stays_until_then(tmp_path):
    folder = SnapshotFolder(tmp_path)
    old, new = SnapshotId(9, False, "aa", "01"), SnapshotId(10, False, "aa", "02")
    assert save(folder, old)
    assert not save(folder, new, ranks=[0])

    def cut_off():
        yield b"da"
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        folder.write_part(new, 1, cut_off())
    assert folder.newest(2).snapshot == old
    assert save(folder, new, ranks=[1])
    assert folder.newest(2).snapshot == new
    assert list(tmp_path.iterdir()) == [folder.path_of(new)]


def test_the_snapshots_of_another_training_are_never_removed(tmp_path):
    folder = SnapshotFolder(tmp_path)
    save(folder, SnapshotId(1, False, "aa", "01"))
    save(folder, SnapshotId(2, False, "bb", "02"))
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(UnusableSnapshotError, match="more than one training"):
        folder.newest(2)


def test_a_manifest_that_an_editor_on_windows_has_saved_still_opens(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "kept")
    manifest = the_snapshot(tmp_path) / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert SnapshotFolder(tmp_path / "kept").newest(2).snapshot.step == 8


def run_without_launcher(folder, script, ranks):
    """Starts the ranks as `srun` would. They meet in a file, so that they need no port."""
    path = Path(write_script(folder, script))
    meeting = f'"gloo", "file://{folder}/store-{os.urandom(4).hex()}", rank=rank, world_size={ranks}'
    path.write_text(path.read_text().replace('"gloo"', meeting))
    env = os.environ | {"HANGLESS_SNAPSHOT_DIR": "kept", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    places = [{"RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {} for rank in range(ranks)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, path], cwd=folder, env=env | each, **pipes) for each in places
    ]
    try:
        outputs = [process.communicate(timeout=50) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], *map("".join, zip(*outputs, strict=True))


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_run_a_folder_is_enough_to_survive_sigterm(tmp_path, ranks):
    script = LOOP.format(fault="meet(); signal.raise_signal(signal.SIGTERM)")
    codes, _, errors = run_without_launcher(tmp_path, script, ranks)
    assert codes == [-signal.SIGTERM] * ranks, errors
    codes, output, errors = run_without_launcher(tmp_path, script, ranks)
    assert (codes, output) == ([0] * ranks, "from 4 count 8\n"), errors
    weights = load_file(the_snapshot(tmp_path) / f"rank-{ranks - 1}.safetensors")["model.weight"]
    assert torch.equal(weights, torch.tensor([[8.0]]))


def test_without_run_the_programs_own_handler_of_sigterm_still_runs(tmp_path):
    script = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
    script += LOOP.format(fault="signal.raise_signal(signal.SIGTERM)")
    codes, _, errors = run_without_launcher(tmp_path, script, 1)
    assert codes == [7], errors
    assert the_snapshot(tmp_path).name.startswith("step-4-")


def test_without_run_a_loop_whose_iterator_outlives_it_is_saved_at_exit(tmp_path):
    script = """
pairs = zip(hangless.steps(8, model=model), range(8))
for step, _ in pairs:
    assert step < 4
"""
    codes, _, errors = run_without_launcher(tmp_path, script, 1)
    assert codes == [1], errors
    assert the_snapshot(tmp_path).name.startswith("step-4-")


def test_without_run_sigterm_inside_a_call_of_logging_does_not_hang(tmp_path):
    script = """
import logging

class Interrupted(logging.StreamHandler):
    def emit(self, record):
        if record.name == "root":
            signal.raise_signal(signal.SIGTERM)

logging.basicConfig(handlers=[Interrupted()])
"""
    codes, _, errors = run_without_launcher(tmp_path, script + LOOP.format(fault="logging.error('loss')"), 1)
    assert codes == [-signal.SIGTERM], errors
    assert the_snapshot(tmp_path).name.startswith("step-4-")


def signal_launcher_and_sync(folder):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.3)  # The launcher's main thread has got the signal by then, and could have ended.


def test_sigterm_during_the_last_write_does_not_cut_it_short(tmp_path):
    slow_disk = {"hangless.recovery.keeper._folder._sync": signal_launcher_and_sync}
    ended = run_with_constants(tmp_path, LOOP.format(fault="die() if rank == 1 else None"), slow_disk)
    assert ended.returncode == 143, ended.stderr
    assert "Traceback" not in ended.stderr
    assert (the_snapshot(tmp_path) / "manifest.json").exists()


def sync_once_the_ranks_are_done(folder):
    until(lambda: os.path.exists("done"))


def test_a_slow_write_does_not_cost_the_last_snapshot(tmp_path):
    script = """
for step in hangless.steps(8, model=model):
    while step == 1 and not os.listdir("kept"):  # Until the first snapshot is being written.
        time.sleep(0.01)
    time.sleep(0.5)
    work()
open("done", "w").close()
"""
    constants = {
        "hangless.recovery.keeper._disk._SAVE_INTERVAL": 0,
        "hangless.recovery.keeper._folder._sync": sync_once_the_ranks_are_done,
    }
    ended = run_with_constants(tmp_path, script, constants, every="auto")
    assert ended.returncode == 0, ended.stderr
    assert the_snapshot(tmp_path).name.startswith("step-8-")
