"""The page on metrics."""

import re
import sys
from pathlib import Path

from doc_blocks import covers, prose_of, shell
from scraping import RULES, Host, Scrape, event, require_promtool

from hangless.record._verdict import Cause
from hangless.telemetry._files import append_event

PAGE = "docs/reference/metrics.md"


@covers(PAGE, "node-exporter")
def test_the_recipe_leaves_one_file_that_the_exporter_can_read(block, tmp_path):
    # With a JOB, the command keeps away from the jobs of other tests.
    (tmp_path / "bin").mkdir()
    program = tmp_path / "bin/hangless"
    program.write_text(f'#!/bin/sh\nexec "{Path(sys.executable).with_name("hangless")}" "$@" "no such job"\n')
    program.chmod(0o755)
    folder = tmp_path / "textfiles"
    folder.mkdir()
    verdict = event(cause=Cause.TRANSPORT)
    append_event(tmp_path / "jobs", verdict)

    script = block.text.replace("/var/lib/prometheus/node-exporter", str(folder))
    ended = shell(f"umask 077\n{script}", tmp_path)
    assert ended.returncode == 0, ended.stderr
    [file] = folder.iterdir()
    assert (file.suffix, file.stat().st_mode & 0o777) == (".prom", 0o644)
    scrape = Scrape(file.read_text())
    assert verdict.time.timestamp() in [last.value for last in scrape.all("last_verdict_timestamp_seconds")]
    scrape.check()


@covers(PAGE, "alerts.yml")
def test_the_rules_can_be_written_out(block, tmp_path):
    require_promtool()
    ended = shell(f"set -e\n{block.text}", tmp_path)
    assert ended.returncode == 0 and "SUCCESS" in ended.stdout, ended.stderr
    assert (tmp_path / "hangless-alerts.yml").read_text() == RULES.read_text()


def test_the_tables_list_every_metric_and_alert(jobs, monkeypatch):
    listed = set(re.findall(r"^\| `([hH]angless\w+)` \|", prose_of(PAGE), re.M))
    alerts = set(re.findall(r"- alert: (\w+)", RULES.read_text()))
    assert listed == Host(jobs, monkeypatch).scrape().names | alerts
