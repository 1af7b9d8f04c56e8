"""Each verdict and restart of a job on several hosts is one event, although every host has a launcher."""

import signal

import pytest
from command_line import invoke
from published import Hook, events_in, facts
from recovering_jobs import RecoveringJob
from spread_jobs import PORTS, SpreadJob, await_contact, await_heartbeats
from waiting import until

PRELUDE = """
import os, signal, time
rank = int(os.environ["RANK"])

def start():
    global dist
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    store.set(str(rank), "")
    store.wait([str(each) for each in range(dist.get_world_size())])

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


class HookedJob(RecoveringJob):
    """With a `script`, it runs that and not the loop."""

    def __init__(self, network, folder, rendezvous, *words, script=None, **named):
        self.hook = Hook(folder, seconds=0.5)
        super().__init__(network, folder, rendezvous, f"--on-verdict={self.hook}", *words, **named)
        if script:
            self._script = [folder / "train.py"]
            self._script[0].write_text(PRELUDE + script)

    def events(self, kind=None):
        return events_in(*self._folder.glob("*/"), kind=kind)

    def check(self, *expected):
        assert list(map(facts, self.events())) == list(expected), f"{self.events()}{self}"
        assert self.hook.runs == self.events("verdict")


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_an_error_on_every_host_before_any_group_is_one_verdict(network, tmp_path, rendezvous):
    job = HookedJob(network, tmp_path, rendezvous, script="raise SystemExit(3)", hosts=3)
    job.start()
    job.await_end(1)
    [event] = job.events()
    assert (event["cause"], event["job"], job.hook.runs) == ("exited", "", [event])


KILLED = """
start()
if rank == {rank}:
    os.kill(os.getpid(), signal.SIGKILL)
{then}
dist.barrier()
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_a_launcher_leaves_the_verdict_to_the_monitors(network, tmp_path, rank):
    job = HookedJob(network, tmp_path, "static", script=KILLED.format(rank=rank, then=""))
    job.start()
    job.await_end(1)
    job.check(("verdict", "died", [rank], None))


def test_a_death_that_is_waited_for_only_after_its_launcher_has_ended_is_one_verdict(network, tmp_path):
    job = HookedJob(network, tmp_path, "static", script=KILLED.format(rank=1, then="wait_for('go')"))
    _, second = job.start()
    job.until(lambda: second.process.poll() is not None)
    (tmp_path / "go").touch()
    job.await_end(1)
    job.check(("warning", "died", [1], None), ("verdict", "died", [1], None))


def test_an_error_on_every_host_after_the_last_call_is_one_verdict(network, tmp_path):
    job = HookedJob(network, tmp_path, "static", script="start()\nraise KeyError('weights')")
    job.start()
    job.await_end(1)
    [event] = job.events("verdict")
    assert (event["cause"], event["points_to"], job.hook.runs) == ("raised", "code", [event])


def test_a_signal_to_every_launcher_of_a_hung_job_is_one_verdict(network, tmp_path):
    script = "start()\ntime.sleep(600) if rank else dist.barrier()"
    job = HookedJob(network, tmp_path, "static", script=script, env={"HANGLESS_WARN_AFTER": "2.5"})
    job.start()
    job.until(job.events)
    for launcher in job.launchers:
        launcher.process.send_signal(signal.SIGTERM)
    job.await_end(128 + signal.SIGTERM)
    job.check(("warning", "absent", [1], None), ("verdict", "absent", [1], None))


FAILS_ONCE = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    raise KeyError"


def test_a_restart_of_a_plain_job_is_one_event(network, tmp_path):
    job = HookedJob(network, tmp_path, "static", "--max-restarts=1", script=FAILS_ONCE)
    job.start()
    job.await_end(0)
    assert sorted(each["kind"] for each in job.events()) == ["restart", "verdict"], str(job)


# The launcher with the store ends only once the other has asked, however slow this machine is.
WAITS_LONG = """
from hangless.cli.run import _events, _speaker
_speaker._OTHERS_TIMEOUT = _events._JOIN_TIMEOUT = 600
"""
ASKS_LATE = """
import time
from hangless.cli.run import _events, _speaker
_speaker._STORE_TIMEOUT = _events._JOIN_TIMEOUT = 30
add = _speaker.Speaker._add

def add_late(*arguments):
    time.sleep(1)
    count = add(*arguments)
    print("the store has answered", flush=True)
    return count

_speaker.Speaker._add = add_late
"""


@pytest.mark.parametrize(
    ("rendezvous", "restarts", "kinds"),
    [("static", 0, ["verdict"]), ("static", 1, ["restart", "verdict"]), ("c10d", 0, ["verdict"])],
)
def test_the_store_outlasts_the_last_request_of_a_slower_launcher(
    network, tmp_path, rendezvous, restarts, kinds
):
    job = HookedJob(network, tmp_path, rendezvous, f"--max-restarts={restarts}", script=FAILS_ONCE)
    job.launch(job.hosts[0], 0, prelude=WAITS_LONG)
    job.launch(job.hosts[1], 1, prelude=ASKS_LATE)
    job.await_end(0 if restarts else 1)
    assert sorted(each["kind"] for each in job.events()) == kinds, str(job)
    assert job.launchers[1].output.count("the store has answered") == len(kinds), str(job)


def test_a_death_and_a_lost_host_each_have_a_verdict_a_restart_and_a_recovery(network, tmp_path):
    env = {"HANGLESS_UNREACHABLE_AFTER": "3", "HANGLESS_PORTS": PORTS}
    job = HookedJob(network, tmp_path, "static", "--max-restarts=2", env=env)
    job.plant(3, 1, "kill")
    job.hold_at(8)
    first, _ = job.start()
    job.await_hold(8)
    job.until(lambda: job.events("recovery"))
    await_contact(job.hosts, "29600-29650")  # The mirror takes a port from the other end.
    job.destroy(first)
    job.release(8)
    job.until(lambda: len(job.events("verdict")) == 2)
    job.replace(first)
    job.await_same_bits()
    kinds = ("verdict", "restart", "recovery")
    events = [each for each in job.events() if each["kind"] in kinds]
    assert [facts(each)[:3] for each in events] == [
        *((kind, "died", [1]) for kind in kinds),
        *((kind, "unreachable", [0]) for kind in kinds),
    ], str(job)
    assert [each["hosts"] for each in events] == [[job.hosts[1].name]] * 3 + [[first.host.name]] * 3
    assert [each["points_to"] for each in events] == [None] * 3 + ["hardware"] * 3
    assert job.hook.runs == events[::3]


def test_a_host_that_is_cut_off_is_blamed_by_the_rest_and_blames_no_hardware(network, jobs, tmp_path):
    hosts = network.build(3)
    hook = Hook(tmp_path)
    job = SpreadJob(jobs, hosts, on_verdict=hook).await_contact()
    await_heartbeats(hosts[2])
    network.cut(hosts[2])
    job.outcomes()
    jobs.output()
    events = sorted(events_in(*jobs.folder.iterdir()), key=lambda each: each["written_on"])
    assert [(each["written_on"], each["cause"], each["hosts"], each["points_to"]) for each in events] == [
        ("node0", "unreachable", ["node2"], "hardware"),
        ("node2", "unreachable", ["node0", "node1"], None),
    ]
    assert (len(hook.runs), events[0]["job"]) == (2, events[1]["job"])
    assert invoke("offenders", "--exclude", "--count-unexplained", jobs.folder).stdout == "node2\n"


@pytest.mark.parametrize("numbers", [[signal.SIGKILL], [signal.SIGSTOP]], ids=["killed", "stopped"])
def test_a_host_whose_kernel_answers_is_not_called_broken(network, jobs, numbers):
    hosts = network.build(2)
    job = SpreadJob(jobs, hosts).await_contact()
    hosts[0].send_signals(signal.SIGSTOP, *numbers)
    job.outcomes([1])
    hosts[0].kill()
    until(lambda: not jobs.monitors())
    [event] = events_in(*jobs.folder.iterdir(), kind="verdict")
    assert (event["hosts"], event["points_to"]) == (["node0"], None), event["message"]
