"""When and how `hangless run` restarts a job that uses `steps`, and when it does not."""

import pytest
from command_line import invoke_json
from counting_jobs import notices, run_script

LOOP = """
for step in hangless.steps(6, model=model):
    work()
    {fault}
meet()
say("count", count())
"""


@pytest.mark.parametrize("mode", [(), ("--watch",)], ids=["backend", "watch"])
def test_a_healthy_job_prints_nothing_and_leaves_nothing(tmp_path, mode):
    ended = run_script(tmp_path, LOOP.format(fault=""), *mode, restarts=2, forked=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "count 6\n", "")


def test_the_same_exception_at_the_same_step_twice_stops_the_job(tmp_path):
    fault = "if (rank, step) == (1, 3): raise KeyError(f'no sample in {object()}')"
    ended = run_script(tmp_path, LOOP.format(fault=fault), restarts=5, forked=False)
    assert ended.returncode == 1
    assert notices(ended).count("starting the ranks again") == 1
    assert "same error twice in step 3 is a bug: KeyError: 'no sample in <object" in notices(ended)[-2]
    assert notices(ended)[-1] == "the job had 2 faults"
    assert ended.stderr.endswith("(raised); the job ended there\n")


def test_the_same_mismatch_twice_stops_the_job(tmp_path):
    fault = "if (rank, step) == (2, 3): dist.barrier()"
    ended = run_script(tmp_path, LOOP.format(fault=fault), restarts=5, ranks=3)
    assert ended.returncode == 1
    assert notices(ended).count("starting the ranks again") == 1
    assert "is a bug: a mismatch of rank 2" in ended.stderr


@pytest.mark.parametrize(
    "fault",
    [
        "if rank == 1 and attempt < 3 and step == 2 + attempt: raise OSError('the disk is busy')",
        "if rank == 1 and attempt < 3 and step == 2: raise OSError(f'fault {attempt}')",
        "if rank == 1 and attempt < 3 and step == 2: die()",
    ],
    ids=["other steps", "other exceptions", "kills"],
)
def test_faults_that_are_no_repeated_error_use_the_restarts(tmp_path, fault):
    ended = run_script(tmp_path, LOOP.format(fault=fault), restarts=3)
    assert (ended.returncode, ended.stdout) == (0, "count 6\n"), ended.stderr
    assert notices(ended)[-1] == "the job had 3 faults"


def test_restarts_run_out_and_each_attempt_keeps_its_report(tmp_path):
    ended = run_script(tmp_path, LOOP.format(fault="if (rank, step) == (1, 2 + attempt): die()"), restarts=1)
    assert ended.returncode == 1
    assert ended.stderr.count("hangless: rank 1 died of SIGKILL") == 2
    assert notices(ended)[-2:] == ["no restarts are left (--max-restarts)", "the job had 2 faults"]
    found = invoke_json("explain", tmp_path / "jobs", status=1)
    assert (found["cause"], found["culprits"], found["other_jobs"]) == ("died", [1], 1)


CATCHES = """
try:
    for step in hangless.steps(6, model=model):
        work()
        if (attempt, rank, step) == (0, 1, 2):
            {fault}
except hangless.CollectiveError:
    time.sleep(600)
say("count", count())
"""


@pytest.mark.parametrize("fault", ["die()", "dist.barrier()"], ids=["a rank fails", "no rank fails"])
def test_ranks_that_caught_the_error_get_no_grace(tmp_path, fault):
    ended = run_script(tmp_path, CATCHES.format(fault=fault), "--shutdown-grace=600", restarts=1)
    assert (ended.returncode, ended.stdout) == (0, "count 6\n"), ended.stderr


def test_the_culprit_is_named_even_if_no_rank_waits_for_it(tmp_path):
    fault = "if (attempt, step) == (0, 2): die() if rank == 1 else time.sleep(600)"
    ended = run_script(tmp_path, LOOP.format(fault=fault), restarts=1)
    assert (ended.returncode, ended.stdout) == (0, "count 6\n"), ended.stderr
    assert "  in step 2: rank 1 on " in ended.stderr
    assert "rank 0 died" not in ended.stderr


def test_an_error_that_was_handled_before_the_loop_causes_no_restart(tmp_path):
    handled = """
side = dist.new_group()
try:
    dist.barrier(side) if rank else dist.all_reduce(torch.ones(1), group=side)
except hangless.CollectiveError:
    pass
"""
    ended = run_script(tmp_path, handled + LOOP.format(fault="time.sleep(0.1)"), restarts=1)
    assert (ended.returncode, ended.stdout) == (0, "count 6\n"), ended.stderr
    assert "starting the ranks again" not in ended.stderr


def test_a_job_without_a_group_recovers(tmp_path):
    script = "dist.destroy_process_group()" + LOOP.format(fault="if (attempt, step) == (0, 2): sys.exit(3)")
    ended = run_script(tmp_path, script, restarts=1, ranks=1)
    assert (ended.returncode, ended.stdout) == (0, "count 6\n"), ended.stderr
    assert "going on from step 2" in notices(ended)


TELLS_ITS_START = """
say("warm" if sys._getframe().f_back else "cold")
for step in {loop}:
    work()
    if (attempt, rank, step) == (0, 1, 2):
        die()
meet()
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("loop", "words", "second"),
    [
        ("hangless.steps(6, model=model)", (), "warm"),
        ("hangless.steps(6, model=model)", ("--cold-restarts",), "cold"),
        ("range(6)", (), "cold"),
    ],
    ids=["steps", "asked for cold", "no steps"],
)
def test_only_a_job_that_uses_steps_restarts_warm(tmp_path, loop, words, second):
    ended = run_script(tmp_path, TELLS_ITS_START.format(loop=loop), *words, restarts=1, forked=False)
    assert (ended.returncode, ended.stdout) == (0, f"cold\n{second}\n"), ended.stderr
    assert ("the job had 1 fault" in notices(ended)) == ("steps" in loop)


def test_a_script_that_fails_only_when_warm_is_started_cold(tmp_path):
    script = "assert not sys._getframe().f_back"
    script += TELLS_ITS_START.format(loop="hangless.steps(6, model=model)")
    ended = run_script(tmp_path, script, restarts=2, forked=False)
    assert (ended.returncode, ended.stdout) == (0, "cold\ncold\n"), ended.stderr
    assert "so later starts are cold" in ended.stderr


def test_stock_groups_do_not_read_the_keys_of_an_attempt_that_failed_before_the_loop(tmp_path):
    script = """
store = dist.distributed_c10d._get_default_store()
say(store.check(["left behind"]))
meet()
store.set("left behind", "")
if (attempt, rank) == (0, 1):
    die()
meet()
"""
    ended = run_script(tmp_path, script, "--watch", restarts=1)
    assert (ended.returncode, ended.stdout) == (0, "False\nFalse\n"), ended.stderr


def test_snapshots_that_do_not_fit_cost_one_warning_with_the_sizes(tmp_path):
    script = 'model.register_buffer("table", torch.zeros(1).expand(2**40))' + LOOP.format(fault="")
    ended = run_script(tmp_path, script, restarts=1)
    assert (ended.returncode, ended.stdout) == (0, "count 6\n"), ended.stderr
    [warning] = notices(ended)
    assert "The state of 2 ranks takes 8 TiB, so two copies need 16 TiB, and " in warning
    assert warning.endswith("The job goes on without snapshots.")
