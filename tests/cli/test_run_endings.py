"""How `hangless run` ends a job: survivors that handle the error, signals, and ranks that never come."""

import signal

import pytest
from command_line import invoke_json
from launched import FORKED, hangless_run

PRELUDE = """
import gc, glob, os, signal, sys, threading, time
import torch, torch.distributed as dist
import hangless
gc.freeze()
rank = int(os.environ["RANK"])

def until(condition):
    while not condition():
        time.sleep(0.01)

def meet():  # So that a short timeout need not cover the import of torch.
    open(f"ready-{rank}", "w").close()
    until(lambda: len(glob.glob("ready-*")) == int(os.environ["WORLD_SIZE"]))

def signal_launcher_after(seconds):
    timer = threading.Timer(seconds, os.kill, (os.getppid(), int(sys.argv[1])))
    timer.daemon = True
    timer.start()

def load_batch():
    time.sleep(600)
"""


@pytest.fixture
def run(tmp_path):
    def run(script, *words, argument="", **named):
        (tmp_path / "train.py").write_text(PRELUDE + script)
        return hangless_run(tmp_path, *words, str(tmp_path / "train.py"), str(argument), **named)

    return run


def test_with_run_path_a_healthy_job_ends(run):
    result = run("dist.init_process_group('gloo')", *FORKED)
    assert (result.returncode, result.stderr) == (0, "")


def last_verdict(result):
    return result.stderr[result.stderr.rindex("hangless: ") + len("hangless: ") :].rstrip()


HANDLES = """
dist.init_process_group("gloo")
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    dist.barrier()
except hangless.CollectiveError:
    dist.destroy_process_group()
    if sys.argv[1] == "in a grace block" and rank == 0:
        with hangless.grace(600):
            time.sleep(2)
    elif sys.argv[1] == "in a grace block":
        load_batch()
    else:
        time.sleep(1)
    open(f"checkpoint-{rank}", "w").close()
"""


def test_survivors_that_caught_the_error_finish_their_checkpoint(run, tmp_path):
    result = run(HANDLES, *FORKED, ranks=3, _EXIT_TIMEOUT=0.3)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-0", "checkpoint-2"]
    assert (result.returncode, "ending" in result.stderr) == (1, False), result.stderr
    assert last_verdict(result).startswith("rank 1 died of SIGKILL")
    assert "aborted group" not in result.stderr


def test_a_grace_block_extends_the_time_and_whoever_is_ended_is_named(run, tmp_path):
    result = run(
        HANDLES, "--shutdown-grace=0.5", *FORKED, argument="in a grace block", ranks=3, _EXIT_TIMEOUT=1
    )
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-0"], result.stderr
    assert "ending rank 2, which caught the error but did not finish within 0.5 s" in result.stderr


LETS_IT_THROUGH = """
dist.init_process_group("gloo")
threading.Thread(target=load_batch).start()  # It keeps the process alive after the exception.

def evaluate():
    dist.broadcast(torch.ones(1), 0)

if rank == 0:
    evaluate()
try:
    dist.barrier()
finally:
    threading.Timer(1, os._exit, (1,)).start()
    raise OSError("the disk is full")
"""


def test_ranks_that_let_the_error_through_get_no_grace_and_their_tracebacks_are_shown(run):
    result = run(LETS_IT_THROUGH, "--shutdown-grace=600", _EXIT_TIMEOUT=0.3)
    assert "ending rank 0, which is still running" in result.stderr
    tracebacks = result.stderr.removesuffix(last_verdict(result) + "\n")
    assert "in evaluate\n    dist.broadcast(" in tracebacks
    assert "OSError: the disk is full" in tracebacks
    assert result.stderr.count(last_verdict(result).partition("\n")[0]) == 1


HANGS = """
dist.init_process_group("gloo")
dist.barrier()
if rank == 1:
    load_batch()
signal_launcher_after(3)
dist.barrier()
"""


def test_a_second_sigterm_as_at_slurms_time_limit_does_not_cost_the_verdict(run):
    twice = HANGS.replace("signal_launcher_after(3)", "signal_launcher_after(3); signal_launcher_after(3.05)")
    result = run(twice, *FORKED, argument=int(signal.SIGTERM))
    assert result.returncode == 128 + signal.SIGTERM
    assert last_verdict(result).startswith("rank 1 did not come to barrier"), result.stderr
    assert "SIGTERM found the job hung" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_a_hung_job_shows_who_waited_for_whom(run, tmp_path, number):
    result = run(HANGS, *FORKED, argument=int(number))
    verdict = last_verdict(result)
    assert (result.returncode, verdict[:19]) == (128 + number, "rank 1 did not come"), result.stderr
    assert "in load_batch" in verdict
    found = invoke_json("explain", tmp_path / "jobs", status=1)
    assert (found["message"], found["culprits"], found["later_verdicts"]) == (verdict, [1], [])


STANDS_STILL = """
dist.init_process_group("gloo")
dist.barrier()
if rank == 0:
    signal_launcher_after(3)
load_batch()
"""


def test_a_signal_to_a_job_that_is_stuck_outside_its_calls_shows_where(run, tmp_path):
    verdict = last_verdict(run(STANDS_STILL, *FORKED, argument=int(signal.SIGINT)))
    assert verdict.startswith("no rank had made a call")
    assert verdict.count("in load_batch") == 1
    found = invoke_json("explain", tmp_path / "jobs", status=1)
    assert (found["message"], found["culprits"]) == (verdict, [])


MOVES = """
dist.init_process_group("gloo")
dist.barrier()
if rank == 0:
    signal_launcher_after(0.8)
while True:
    time.sleep(rank)
    dist.barrier()
"""


def test_a_signal_to_a_moving_job_blames_nobody(run, tmp_path):
    result = run(MOVES, *FORKED, argument=int(signal.SIGTERM))
    assert (result.returncode, "hangless" in result.stderr) == (143, False), result.stderr
    assert not list(tmp_path.glob("jobs/*/report.json"))


NEVER_COMES = """
meet()
if rank == 1:
    until(lambda: glob.glob("jobs/*/rank-0.ledger"))
    if sys.argv[1] == "raised":
        raise KeyError("no such setting")
    if sys.argv[1] == "absent":
        load_batch()
    os.kill(os.getpid(), signal.SIGKILL if sys.argv[1] == "died" else signal.SIGSTOP)
try:
    dist.init_process_group("gloo")
except hangless.CollectiveError as error:
    print(error.verdict.cause, error.verdict.culprits, flush=True)
    raise
"""


@pytest.mark.parametrize(
    ("cause", "words", "shown"),
    [
        ("died", FORKED, "died of SIGKILL"),
        ("frozen", ("--timeout=1", *FORKED), "stopped"),
        ("raised", (), "KeyError: 'no such setting'"),
        ("absent", ("--timeout=2",), "in load_batch"),
    ],
)
def test_a_rank_that_never_reaches_init_process_group(run, cause, words, shown):
    result = run(NEVER_COMES, *words, argument=cause, _EXIT_TIMEOUT=1)
    assert (result.returncode, result.stdout) == (1, f"{cause} (1,)\n"), result.stderr
    assert shown in last_verdict(result)


DISAGREES_AND_IS_KILLED = """
dist.init_process_group("gloo")
dist.barrier()
# No other thread gets to run from here on, so only a post-mortem can see that the calls disagree.
sys.setswitchinterval(600)
work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


# The signal ends rank 1 while rank 0 still waits, as when the launcher is slow to pass it on.
ENDS_ONE_FIRST = """
signal.signal(signal.SIGINT, signal.SIG_IGN if rank == 0 else lambda *_: 1 / 0)
"""


def test_what_the_signal_does_to_a_hung_job_is_no_later_verdict(run, tmp_path):
    result = run(ENDS_ONE_FIRST + HANGS, *FORKED, argument=int(signal.SIGINT))
    found = invoke_json("explain", tmp_path / "jobs", status=1)
    assert (found["message"], found["later_verdicts"]) == (last_verdict(result), [])


def test_a_post_mortem_is_printed_once(run):
    result = run(DISAGREES_AND_IS_KILLED, *FORKED)
    assert result.stderr.count("Report:") == 1, result.stderr


# Process 1 is never rank 1. Only process 0 is on time, so at first the monitor knows no better.
NUMBERS_ANEW = """
numbers = eval(sys.argv[1])
meet()
if rank:
    time.sleep(2)
if rank in numbers:
    dist.init_process_group(
        "gloo", init_method=f"file://{os.getcwd()}/store", rank=numbers[rank], world_size=len(numbers)
    )
    if rank != 1:
        pair = dist.new_group([0, 1], use_local_synchronization=True)
        time.sleep(rank)
        dist.barrier(pair)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("numbers", [{0: 0, 2: 1}, {0: 0, 1: 2, 2: 1}], ids=["fewer ranks", "another order"])
def test_a_job_with_its_own_numbers_is_not_failed_by_another_process(run, numbers):
    result = run(NUMBERS_ANEW, *FORKED, argument=numbers, ranks=3)
    assert (result.returncode, result.stderr) == (0, "")
