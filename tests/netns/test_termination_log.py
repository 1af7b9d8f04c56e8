"""What `hangless run` leaves in a container's termination log when there is no verdict, and what fits."""

import json
import signal
import sys

import pytest
from pods import open_cluster
from waiting import until

LIMIT = 4096
WRITE = """
import json, os, sys
from hangless.cli.run._termination_log import write_termination_log
write_termination_log(*json.loads(sys.argv[1]))
print(os.path.exists("/dev/termination-log"))
"""


@pytest.fixture
def cluster(tmp_path):
    with open_cluster(tmp_path) as cluster:
        yield cluster


def write(cluster, *notices, after="true", **options):
    """Returns a pod that has run the shell's command `after`, and then written these notices."""
    program = [sys.executable, "-c", WRITE, json.dumps(notices)]
    pod = cluster.start("sh", "-c", f'{after} && exec "$@"', "sh", *program, **options)
    assert pod.wait() == 0, pod.output
    return pod


@pytest.mark.parametrize("shift", ["", "x", "xx"])
def test_a_long_verdict_keeps_its_first_line_and_the_reason_in_whole_characters(cluster, shift):
    verdict = f"rank 1 raised{shift}\n" + f"{'名' * 70}\n" * 50
    log = write(cluster, verdict, "no restarts are left").termination_log
    assert log.startswith(f"hangless: rank 1 raised{shift}\n名")
    assert log.endswith("名...\nhangless: no restarts are left\n")
    assert LIMIT - 3 < len(log.encode()) <= LIMIT


def test_a_long_reason_leaves_room_for_the_verdict(cluster):
    log = write(cluster, "rank 1 raised", "why" * LIMIT).termination_log
    assert log.startswith("hangless: rank 1 raised\nhangless: whywhy")
    assert len(log.encode()) <= LIMIT


def test_earlier_text_is_replaced_and_control_characters_are_spelt_out(cluster):
    pod = write(cluster, "", "a \x1b[2J\udcff", after="seq 100 > /dev/termination-log")
    assert pod.termination_log == "hangless: a \\x1b[2J\\udcff\n"


def test_the_log_is_never_created(cluster):
    assert write(cluster, "rank 1 died", has_termination_log=False).output == "False\n"


@pytest.mark.parametrize("make", ["mkdir", "mkfifo", "ln -s /dev/full"])
def test_a_log_that_cannot_be_written_is_no_error(cluster, make):
    pod = write(cluster, "rank 1 died", after=f"{make} /dev/termination-log", has_termination_log=False)
    assert pod.output == "True\n"


@pytest.mark.parametrize(
    ("option", "start"),
    [
        ("--timeout=soon", "hangless: timeout must be"),
        ("--max-restarts=many", "hangless: argument --max-restarts"),
        ("--rdzv-backend=none", "hangless: the launcher failed: ValueError: "),
    ],
)
def test_a_bad_setting_is_left_there_also_behind_a_shell(cluster, option, start):
    pod = cluster.start("sh", "-c", f"hangless run {option} train.py; exit $?")
    assert pod.wait() == 2
    assert pod.termination_log.startswith(start)
    assert pod.termination_log.removeprefix("hangless: ") in pod.output


def test_a_launcher_that_is_killed_is_named(cluster):
    pod = cluster.start("hangless", "run", "--no-python", "sleep", "600")
    [launcher] = until(lambda: pod.pid_1.name() == "hangless" and pod.pid_1.children())
    launcher.kill()
    assert pod.wait() == 128 + signal.SIGKILL
    assert pod.termination_log == pod.output == "hangless: the launcher died of SIGKILL\n"
