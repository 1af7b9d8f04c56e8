"""What a verdict says of a rank's exception, ended or still in flight, and of its exit status."""

import contextlib
import os
import pickle
import sys
import threading
import time
import traceback
from concurrent.futures.process import _RemoteTraceback

import pytest
import torch
import torch.distributed as dist
from jobs import LONG, all_reduce, caught, line_of, own_monitor, verdict_of
from torch._utils import ExceptionWrapper

from hangless.diagnosis import _exceptions as exceptions
from hangless.rank._errors import describe, in_flight
from hangless.record._frames import library_folders
from hangless.record._reader import open_ledger


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        try:
            return {}["label"]
        except KeyError as error:
            raise ValueError(f"shard {index} is corrupt") from error


def loads_a_bad_shard(rank):
    if rank == 1:
        next(iter(torch.utils.data.DataLoader(Shards(), num_workers=1)))
    all_reduce()


def test_a_workers_exception_shows_the_users_frame_and_message(jobs):
    message = verdict_of(jobs.run(loads_a_bad_shard, 2, ranks=[0]), "raised", (1,))
    assert message.startswith("rank 1 raised ValueError: shard 0 is corrupt, in DataLoader worker process 0")
    assert line_of(loads_a_bad_shard, "DataLoader(") in message
    assert f"{line_of(Shards.__getitem__, 'raise ValueError')} in __getitem__" in message
    assert "KeyError: 'label'" in message


def shown(function):
    """What a verdict shows of the exception that this function raises."""
    with pytest.raises(BaseException) as raised:
        function()
    failure = describe(raised.value, library_folders())
    return "\n".join([exceptions.summary(failure), *exceptions.traceback(failure)])


def throw(error):
    raise error


def test_a_long_text_keeps_both_ends():
    for separator in ("\n", " "):
        text = separator.join(["cannot load the weights:", *["layer"] * 5000, "expected 7 heads"])
        message = " ".join(shown(lambda text=text: throw(RuntimeError(text))).split())
        assert "cannot load the weights:" in message and "expected 7 heads" in message
        assert len(message) < 2000


def test_a_long_chain_keeps_its_first_cause():
    def wraps(depth):
        try:
            wraps(depth - 1) if depth else throw(OSError("disk on fire"))
        except Exception as error:
            raise RuntimeError(f"layer {depth} failed") from error

    message = shown(lambda: wraps(50))
    assert "layer 50 failed" in message and "OSError: disk on fire" in message
    assert len(message.splitlines()) < 30


def test_a_chain_is_followed_as_python_prints_it():
    def hides():
        try:
            throw(OSError("hidden"))
        except OSError:
            raise KeyError("shown") from None

    def loops():
        first, second = ValueError("first"), ValueError("second")
        first.__cause__, second.__cause__ = second, first
        raise first

    assert "hidden" not in shown(hides)
    assert shown(loops).count("ValueError: second") == 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs exception groups and notes")
def test_groups_and_notes():
    inner = OSError("disk on fire")
    inner.add_note("while reading shard 7")
    message = shown(lambda: throw(ExceptionGroup("tasks failed", [inner])))  # noqa: F821
    assert "OSError: disk on fire" in message and "while reading shard 7" in message


class NeedsTwoArguments(Exception):
    def __init__(self, shard, reason):
        super().__init__(f"shard {shard}: {reason}\nsee the manifest")


@pytest.mark.parametrize("error", [KeyError("label"), NeedsTwoArguments(7, "gone"), AssertionError()])
def test_tracebacks_that_another_process_has_printed(error):
    try:
        throw(error)
    except Exception:
        from_torch = ExceptionWrapper(where="in DataLoader worker process 3")
        from_a_pool = RuntimeError("a task failed")
        from_a_pool.__cause__ = _RemoteTraceback(f'\n"""\n{traceback.format_exc()}"""')
    last_line = f"{type(error).__name__}: {error}".removesuffix(": ").replace("\n", "\n  ")
    for message in (shown(from_torch.reraise), shown(lambda: throw(from_a_pool))):
        assert message.endswith(f"{line_of(throw, 'raise')} in throw\n  {last_line}")
        assert "Traceback" not in message


def test_a_traceback_that_is_cut_off_stays_text():
    text = 'the child said: Traceback (most recent call last):\n  File "a.py", line 1, in f'
    assert 'File "a.py", line 1' in shown(lambda: throw(RuntimeError(text)))


def test_an_exception_whose_text_blocks_does_not_hold_up_its_reader():
    release = threading.Event()

    class Blocks(Exception):
        def __str__(self):
            release.wait(LONG)
            return "too late"

    try:
        throw(Blocks("loss is NaN", 3))
    except Blocks:
        before = set(threading.enumerate())
        texts = [in_flight(library_folders())[threading.get_ident()].text for _ in range(3)]
        readers = set(threading.enumerate()) - before
    finally:
        release.set()
    for reader in readers:
        reader.join()
    assert (texts, len(readers)) == (["loss is NaN"] * 3, 1)


@contextlib.contextmanager
def then(cleanup):
    try:
        yield
    finally:
        cleanup()


def cleans_up(rank, cause):
    own_monitor()
    other = dist.new_group()
    cleanups = {
        "mismatch": dist.barrier,
        "deadlock": lambda: dist.barrier(other),
        "exited": dist.barrier,
        "absent": lambda: time.sleep(LONG),
    }
    if rank == 1:
        with then(cleanups[cause]):
            raise KeyError("no such shard")
    if cause != "exited":
        all_reduce()


@pytest.mark.parametrize("cause", ["mismatch", "deadlock", "exited", "absent"])
def test_an_exception_is_shown_while_its_cleanup_blocks(jobs, cause):
    told = [1] if cause == "exited" else [0]
    outcomes = jobs.run(cleans_up, 2, cause, ranks=told, timeout=2 if cause == "absent" else LONG)
    message = verdict_of(outcomes, cause, {"exited": (0,), "absent": (1,)}.get(cause, ()))
    assert message.count("KeyError: 'no such shard'") == 1, message
    assert line_of(cleans_up, "raise KeyError") in message


def has_handled_an_exception(rank):
    if rank == 1:
        with contextlib.suppress(KeyError):
            raise KeyError("no such shard")
        dist.barrier()
    all_reduce()


def test_an_exception_that_is_over_is_not_shown(jobs):
    assert "KeyError" not in verdict_of(jobs.run(has_handled_an_exception, 2), "mismatch", ())


def exits(rank, how):
    own_monitor()
    dist.barrier()
    if rank == 0:
        all_reduce()
    with contextlib.suppress(SystemExit):
        sys.exit(7)
    if how.endswith("in a handler"):
        try:
            sys.exit(7)
        except SystemExit as first:
            if how.startswith("raise"):
                raise SystemExit(42) from first
            sys.exit(42)
    if how == "raise":
        raise SystemExit(42)
    if how == "os._exit":
        os._exit(42)
    with then(dist.destroy_process_group) if how == "finally" else contextlib.nullcontext():
        sys.exit(42)


@pytest.mark.parametrize(
    "how", ["sys.exit", "raise", "os._exit", "finally", "sys.exit in a handler", "raise in a handler"]
)
@pytest.mark.full_exit
def test_the_exit_status_is_in_the_first_line(jobs, how):
    message = verdict_of(jobs.run(exits, 2, how, ranks=[0]), "died" if how == "os._exit" else "exited", (1,))
    assert "status 42" in message.splitlines()[0]
    assert "status 7" not in message


def uses_sys_exit(rank):
    class Holder:
        exit = sys.exit

    with pytest.raises(SystemExit) as raised:
        Holder().exit("no data")
    assert (raised.type, raised.value.code) == (SystemExit, "no data")
    assert pickle.loads(pickle.dumps(raised.value)).code == "no data"
    assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit


def test_sys_exit_works_as_before(jobs):
    jobs.succeed(uses_sys_exit, 1)


class HangsInTeardown:
    def __del__(self, sleep=time.sleep, seconds=LONG):
        sleep(seconds)


def exits_and_hangs(rank, status):
    if rank == 1:
        sys.keep = HangsInTeardown()
        with then(lambda: None):  # The exception passes a `finally` and a `with`.
            return status and sys.exit(status)
    error = caught(all_reduce)
    [left] = (rank.left for rank in read_snapshots() if rank.left)
    return error, left


def read_snapshots():

    folder = dist.group.WORLD._factory.job.folder
    for path in folder.glob("rank-*.ledger"):
        with contextlib.closing(open_ledger(path)) as ledger:
            yield ledger.snapshot()


@pytest.mark.parametrize("status", [None, 42])
@pytest.mark.full_exit
def test_the_usual_exits_need_no_wait_for_the_end_of_the_process(jobs, status):
    [outcome] = jobs.run(exits_and_hangs, 2, status, ranks=[0])
    error, left = outcome.value
    assert (left.status, left.status_follows) == (status, False)
    assert ("status 42" in str(error)) == bool(status)
