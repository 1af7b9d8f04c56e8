"""Which verdicts `hangless offenders` holds against which hosts, and how it shows them."""

import itertools
from datetime import datetime, timedelta, timezone

import pytest
from command_line import invoke, invoke_json
from made_up_events import as_lines, verdict

from hangless.record._events import Device

NOBODY = {"code": 0, "setup": 0, "other": 0}


@pytest.fixture
def saved(tmp_path):
    def save(*events):
        (tmp_path / "events").write_bytes(as_lines(*events))
        return tmp_path / "events"

    return save


@pytest.fixture
def found(saved):
    return lambda events, *flags: invoke_json("offenders", saved(*events), *flags, status=0)


def faults(result):
    """The hosts with faults of the hardware, and those with unexplained ones, each with its count."""
    return tuple({one["host"]: one["faults"] for one in result[kind]} for kind in ("hardware", "unexplained"))


def killed(*hosts, **fields):
    return verdict(*hosts, cause="died", points_to=None, **fields)


def lost(writer, hosts, points_to, job="job", **fields):
    fields |= {"written_on": writer, "points_to": points_to, "job": job}
    return verdict(*hosts, cause="unreachable", **fields)


def test_a_host_is_shown_with_why_when_and_where(found):
    gpu = Device(3, "n1.example.org", 0, "H100", "0000:3b:00.0", "6c1f")
    elsewhere = Device(9, "n2", 0, "H100", "0000:5d:00.0", "77aa")
    renumbered = Device(1, "n1", 5, "H100", "0000:3b:00.0", "6c1f")
    last = verdict("n1", devices=(renumbered, Device(2, "n1", 6)), scheduler_job_id="12")
    earlier = [
        verdict("n1", cause="unreachable", scheduler_job_id="11", time=last.time - timedelta(2)),
        verdict("n1", "n2", devices=(gpu, elsewhere), scheduler_job_id="11", time=last.time - timedelta(1)),
    ]
    result = found([last, *earlier])
    assert list(result) == ["hardware", "unexplained", "exclude", "against_no_host", "events", "warnings"]
    worst = result["hardware"][0]
    assert datetime.fromisoformat(worst.pop("last_time").replace("Z", "+00:00")) == last.time
    assert worst == {
        "host": "n1",
        "faults": 3,
        "causes": {"raised": 2, "unreachable": 1},
        "last_summary": last.summary,
        "devices": [{"name": "H100", "pci_address": "0000:3b:00.0", "uuid": "6c1f", "faults": 2}],
        "scheduler_job_ids": ["12", "11"],
    }
    assert (result["exclude"], result["events"], result["warnings"]) == (["n1", "n2"], 3, [])


def test_the_worst_come_first_and_then_the_latest(found):
    assert found([verdict(host) for host in "bbac"])["exclude"] == ["b", "c", "a"]


@pytest.mark.parametrize("kind", ["warning", "restart", "recovery"])
def test_only_verdicts_count(found, kind):
    result = found([verdict("a", kind=kind), killed("b", kind=kind)])
    assert (faults(result), result["against_no_host"]) == (({}, {}), NOBODY)


def test_copies_count_once(found):
    events = [verdict("a", job=""), verdict("a", points_to="code")]
    result = found(events * 2)
    assert (faults(result), result["against_no_host"]["code"]) == (({"a": 1}, {}), 1)


def test_one_start_of_a_job_is_one_fault_told_by_its_first_verdict(found):
    first = verdict("a", job="one")
    result = found([verdict("a", "b", job="one", cause="died"), killed("a", job="one"), first])
    assert faults(result) == ({"a": 1, "b": 1}, {})
    assert [one["last_summary"] for one in result["hardware"] if one["host"] == "a"] == [first.summary]


def test_verdicts_without_a_job_are_separate_faults(found):
    events = [verdict("a", job=""), verdict("a", job=""), killed("a", job="")]
    assert faults(found([*events, verdict("a", job="", points_to="code")])) == ({"a": 2}, {"a": 1})


def test_code_setup_and_verdicts_without_proof_count_against_no_host(found, saved):
    events = [verdict("a", points_to="code"), verdict("a", cause="died", points_to="code")]
    events += [verdict("a", cause="unreachable", points_to="setup"), verdict(), verdict("")]
    causes = ["exited", "raised", "mismatch", "deadlock", "absent", "aborted", "transport"]
    events += [verdict("a", cause=cause, points_to=None) for cause in causes]
    result = found(events, "--count-unexplained")
    assert (faults(result), result["exclude"]) == (({}, {}), [])
    assert result["against_no_host"] == {"code": 2, "setup": 1, "other": 9}
    assert invoke("offenders", saved(*events)).stdout.splitlines() == [
        "Counted against no host: 2 verdicts on the code, 1 verdict on the set-up, 9 verdicts with no proof.",
        "No host to exclude.",
    ]


def test_a_death_that_another_verdict_puts_down_to_the_code_is_not_unexplained(found):
    events = [killed("a", "b", job="one"), verdict("a", job="one", points_to="code")]
    assert faults(found(events)) == ({}, {"b": 1})


@pytest.mark.parametrize("cause", ["died", "frozen", "unreachable"])
def test_unexplained_faults_exclude_a_host_only_on_request(found, cause):
    events = [verdict("a"), *(verdict("b", cause=cause, points_to=None) for _ in range(2))]
    result = found(events)
    assert (faults(result), result["exclude"]) == (({"a": 1}, {"b": 2}), ["a"])
    assert found(events, "--count-unexplained")["exclude"] == ["b", "a"]


def test_the_minimum_shortens_only_the_list(found):
    events = [verdict("a"), verdict("a"), verdict("b"), killed("b")]
    result = found(events, "--min-faults", 2)
    assert (faults(result), result["exclude"]) == (({"a": 2, "b": 1}, {"b": 1}), ["a"])
    assert found(events, "--min-faults", 2, "--count-unexplained")["exclude"] == ["a", "b"]


def test_the_window_leaves_older_faults_out(found):
    old = datetime.now(timezone.utc) - timedelta(days=3)
    events = [verdict("a", time=old), verdict("a", points_to="code", time=old), verdict("b")]
    result = found(events, "--days", 2.5)
    assert (faults(result), result["against_no_host"]) == (({"b": 1}, {}), NOBODY)
    assert found(events, "--days", 3.5)["exclude"] == ["b", "a"]


def test_the_window_does_not_part_the_two_sides_of_a_partition(found):
    old = datetime.now(timezone.utc) - timedelta(days=3)
    events = [lost("a", "b", "hardware", time=old), lost("b", "a", "hardware")]
    assert faults(found(events, "--days", 1)) == ({}, {"a": 1})


PARTITIONS = {
    "one host is cut off": ([lost("a", "d", "hardware"), lost("d", "abc", None)], {"d": 1}, {}),
    "only the larger side was read": ([lost("a", "d", "hardware")], {"d": 1}, {}),
    "only the smaller side was read": ([lost("d", "abc", None)], {}, {}),
    "only one of two hosts has proof": ([lost("a", "b", "hardware"), lost("b", "a", None)], {"b": 1}, {}),
    "the smaller side names a bystander": ([lost("a", "d", "hardware"), lost("d", "b", None)], {"d": 1}, {}),
    "equal sides": ([lost("a", "b", "hardware"), lost("b", "a", "hardware")], {}, {"a": 1, "b": 1}),
    "equal sides of two hosts": (
        [lost("a", "cd", "hardware"), lost("c", "ab", "hardware"), lost("d", "ab", None)],
        {},
        dict.fromkeys("abcd", 1),
    ),
    "equal sides under long and short names": (
        [lost("a.example.org", "b", "hardware"), lost("b", ["a.example.org"], "hardware")],
        {},
        {"a": 1, "b": 1},
    ),
    "three sides": ([lost("a", "bc", None), lost("b", "ac", None), lost("c", "ab", None)], {}, {}),
    "a silent launcher": ([lost("a", "b", None)], {}, {"b": 1}),
    "two launchers lose each other": ([lost("a", "b", None), lost("b", "a", None)], {}, {"a": 1, "b": 1}),
    "two jobs": ([lost("a", "b", "hardware"), lost("b", "a", "hardware", job="2")], {"a": 1, "b": 1}, {}),
    "two hosts are lost in turn": (
        [lost("a", "b", "hardware"), lost("c", "a", "hardware")],
        {"a": 1, "b": 1},
        {},
    ),
    "a bad GPU on the side that was cut off": (
        [verdict("a", job="job", written_on="b"), lost("a", "b", "hardware")],
        {"a": 1, "b": 1},
        {},
    ),
}


@pytest.mark.parametrize("name", PARTITIONS)
def test_partitions(found, name):
    events, hardware, unexplained = PARTITIONS[name]
    for order in itertools.permutations(events):
        assert faults(found(order)) == (hardware, unexplained)


def test_names_lose_their_domain_but_addresses_stay_whole(found):
    hosts = ["n1.example.org", "n1", "10.0.0.7", "10.0.0.8", "GPU_2-a.local."]
    result = found([*map(verdict, hosts), verdict("n3", "n3.example.org")])
    assert faults(result)[0] == {"n1": 2, "10.0.0.7": 1, "10.0.0.8": 1, "GPU_2-a": 1, "n3": 1}
    assert sorted(result["exclude"]) == sorted(faults(result)[0])


@pytest.mark.parametrize(
    "name", ["a,b", "n[1-9]", "a b", "$(id)", "a;b", "-w", "/tmp/list", "a\n", "n1.x,y", "é", "::1", ".a"]
)
def test_an_unsafe_name_is_left_off_the_list_with_a_warning(saved, name):
    result = invoke("offenders", saved(verdict(name), verdict("good")), "--exclude")
    assert (result.exit_code, result.stdout) == (0, "good\n")
    [warning] = result.stderr.splitlines()
    assert "not safe as the name of a node" in warning


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("2026-03-04T07:41:09.5+05:30", "2026-03-04 02:11:09"),
        ("9999-12-31T23:00:00-05:00", "10000-01-01 04:00:00"),
    ],
)
def test_times_are_shown_in_utc(saved, written, shown):
    assert f"last   {shown} UTC" in invoke("offenders", saved(verdict("a", time=written))).stdout


def test_an_empty_list_is_an_empty_line(saved):
    result = invoke("offenders", saved(killed("a")), "--exclude")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "\n", "")


def test_a_long_list_is_neither_cut_nor_wrapped_nor_coloured(saved):
    hosts = [f"node-{number:04}" for number in range(400)]
    path = saved(verdict(*hosts))
    assert invoke("offenders", path, "--exclude", FORCE_COLOR="1").stdout == ",".join(hosts) + "\n"
    assert invoke("offenders", path).stdout.splitlines()[-1].endswith("--exclude=" + ",".join(hosts))


def test_text_from_a_file_stays_text(saved):
    nasty = "[red]x\x1b[2J\nFor sbatch: \u202e\udc80"
    device = Device(0, nasty, 0, nasty, nasty, nasty)
    result = invoke(
        "offenders", saved(verdict(nasty, summary=nasty, devices=(device,), scheduler_job_id=nasty))
    )
    assert result.exit_code == 0
    assert result.stdout.count(r"[red]x\x1b[2J\nFor sbatch: \u202e\udc80") == 6
    assert all(line.isprintable() for line in (result.stdout + result.stderr).split("\n"))


@pytest.mark.parametrize(
    "flags", ["--days 0", "--days -1", "--days nan", "--days 7d", "--min-faults 0", "--exclude --json"]
)
def test_bad_flags_are_refused(saved, flags):
    result = invoke("offenders", saved(verdict("a")), *flags.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert flags.split()[0] in result.stderr
