"""The shipped alert rules, run by promtool on series with one sample a minute."""

import json
import re

import pytest
from scraping import RULES, Host, promtool

HOST = {"instance": "node0", "job": "node", "user": "ada"}
JOB = HOST | {"job_name": "J"}
DIED = HOST | {"cause": "died", "points_to": "hardware"}
# An hour of a healthy job. In promtool's notation, "5+2x3" is 5 7 9 11, and "_" is no sample.
HEALTHY = {
    "job_collectives_total": "0+100x60",
    "job_quiet_seconds": "1x60",
    "job_longest_wait_seconds": "1x60",
    "job_grace_seconds": "0x60",
    "job_straggler_rank": "-1x60",
    "job_straggler_cost_ratio": "0x60",
    "recent_verdicts": "0x60",
    "recent_restarts": "0x60",
    "read_problems": "0x60",
    "collected_timestamp_seconds": "0+60x60",
}
WAITS = {"job_quiet_seconds": "0+60x60", "job_longest_wait_seconds": "0+60x60"}
# What differs from a healthy job, and the alerts that then fire, each with its first and last minute.
CASES = {
    "healthy": ({}, {}),
    "the first verdict ever": (
        {"last_verdict_timestamp_seconds": "_x10 590x50", "recent_verdicts": "0x9 1x50"},
        {"HanglessVerdict": (10, 24)},
    ),
    "a second verdict of one kind": (
        {"last_verdict_timestamp_seconds": "-1000x29 1790x30"},
        {"HanglessVerdict": (30, 44)},
    ),
    "old events are pruned": (
        {
            "last_verdict_timestamp_seconds": "-1000x9 -2000x9 stale",
            "recent_verdicts": "5x9 2x9 0x40",
            "recent_restarts": "2x9 1x9 0x40",
        },
        {},
    ),
    "restarts": ({"recent_restarts": "0x4 2x4 3x9 2x40"}, {"HanglessManyRestarts": (10, 19)}),
    "restarts on two hosts": (
        {"recent_restarts": "2x60", "recent_restarts@node1": "0x9 1x50"},
        {"HanglessManyRestarts": (10, 60)},
    ),
    "a stall": (WAITS, {"HanglessLongWait": (8, 60)}),
    "a stall in a grace": (WAITS | {"job_grace_seconds": "2400-60x40 0x19"}, {"HanglessLongWait": (42, 60)}),
    "a slow checkpoint": ({"job_longest_wait_seconds": "0+60x7 0x52"}, {}),
    "no calls": ({"job_quiet_seconds": "0+60x60"}, {"HanglessNoProgress": (33, 60)}),
    "no calls in a grace": ({"job_quiet_seconds": "0+60x60", "job_grace_seconds": "9000-60x60"}, {}),
    "no calls in a side group": ({"job_quiet_seconds": "0+60x60", "job_role": "side group"}, {}),
    "a straggler, which becomes rank 0": (
        {"job_straggler_rank": "3x9 0x50", "job_straggler_cost_ratio": "0.3x60"},
        {"HanglessStraggler": (15, 60)},
    ),
    "a mild straggler": ({"job_straggler_rank": "3x60", "job_straggler_cost_ratio": "0.1x60"}, {}),
    "cron stops": ({"collected_timestamp_seconds": "0+60x9 600x50"}, {"HanglessMetricsStale": (21, 60)}),
    "a passing problem": ({"read_problems": "0x9 1x4 0x45"}, {}),
    "a lasting problem": ({"read_problems": "0x9 1x50"}, {"HanglessMetricsIncomplete": (25, 60)}),
}


def inputs(changes):
    changes = dict(changes)
    job = JOB | {"job_role": changes.pop("job_role")} if "job_role" in changes else JOB
    found = []
    for key, values in (HEALTHY | changes).items():
        name, _, host = key.partition("@")
        labels = job if name.startswith("job_") else DIED if name.startswith("last_") else HOST
        labels = labels | {"instance": host or "node0"}
        selector = ",".join(f'{label}="{value}"' for label, value in labels.items())
        found.append({"series": f"hangless_{name}{{{selector}}}", "values": values})
    return found


def run_rules(folder, changes, **checks):
    test = {"interval": "1m", "input_series": inputs(changes), **checks}
    path = folder / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))  # JSON is YAML.
    assert "SUCCESS" in promtool("test", "rules", path)


@pytest.mark.parametrize("case", CASES)
def test_each_alert_fires_in_its_minutes_and_no_other_does(case, tmp_path):
    changes, firing = CASES[case]
    checks = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [
                {"labels": f'{{alertname="{alert}"}}', "value": 1}
                for alert, (first, last) in firing.items()
                if first <= minute <= last
            ],
        }
        for minute in range(61)
    ]
    run_rules(tmp_path, changes, promql_expr_test=checks)


@pytest.mark.parametrize(
    ("case", "labels", "summary"),
    [
        (
            "the first verdict ever",
            DIED | {"severity": "critical"},
            "A job of ada got the verdict died (points to: hardware). Run hangless explain on node0.",
        ),
        ("a stall", JOB, "A rank of ada has waited for 8m 0s. Run hangless status J on node0."),
        (
            "a straggler, which becomes rank 0",
            JOB,
            "Rank 0 costs a job of ada over a fifth of its time. Run hangless status J on node0.",
        ),
    ],
)
def test_an_alert_says_what_happened_and_where_to_look(case, labels, summary, tmp_path):
    changes, firing = CASES[case]
    [(alert, (first, _))] = firing.items()
    expected = {"exp_labels": {"severity": "warning"} | labels, "exp_annotations": {"summary": summary}}
    check = {"alertname": alert, "eval_time": f"{first}m", "exp_alerts": [expected]}
    run_rules(tmp_path, changes, alert_rule_test=[check])


def test_the_rules_are_valid_and_tested_and_name_only_real_metrics(jobs, monkeypatch):
    rules = RULES.read_text()
    alerts = re.findall(r"- alert: (\w+)", rules)
    assert set(alerts) == {alert for _, firing in CASES.values() for alert in firing}
    named = set(re.findall(r"hangless_\w+", rules))
    assert named and named <= Host(jobs, monkeypatch).scrape().names
    assert f"{len(alerts)} rules found" in promtool("check", "rules", "--lint-fatal", RULES)
