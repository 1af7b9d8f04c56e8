"""The page on `hangless offenders` shows what the command really takes and prints."""

import re

import pytest
from command_line import invoke, invoke_json
from doc_blocks import covers, prose_of, shell
from made_up_events import verdict
from test_docs_commands import check_synopsis

from hangless.record._events import Device
from hangless.telemetry._files import append_event

PAGE = "docs/reference/offenders.md"
GPU = Device(57, "node7", 1, "NVIDIA H100", "0000:3b:00.0", "6c1f0a52-93d4-7be8-20aa-5d7e41c09b13")


@pytest.fixture
def root(tmp_path):
    """The events behind the page's sample."""
    ecc = {"summary": "rank 57 had a CUDA error: uncorrectable ECC error encountered", "devices": (GPU,)}
    lost = {"summary": "ranks 96-103 on node12 cannot be reached", "cause": "unreachable"}
    killed = {"summary": "rank 25 was killed by SIGKILL", "cause": "died", "points_to": None}
    for event in (
        verdict("node7", time="2026-03-01T08:00:00Z", scheduler_job_id="4102", **ecc),
        verdict("node12", time="2026-03-02T23:40:51Z", scheduler_job_id="4131", **lost),
        verdict("node3", time="2026-03-03T14:05:30Z", scheduler_job_id="4160", **killed),
        verdict("node7", time="2026-03-04T02:11:09Z", scheduler_job_id="4188", **ecc),
        *(verdict("node1", points_to=area) for area in ("code", "code", "code", "setup")),
    ):
        append_event(tmp_path, event)
    return tmp_path


@covers(PAGE, "hangless offenders [")
def test_the_synopsis_of_offenders(block):
    check_synopsis(block)


@covers(PAGE, "Faults of the hardware:")
def test_the_sample_is_what_the_command_prints(block, root):
    assert invoke("offenders", root).stdout == block.text


@covers(PAGE, "job.sh")
def test_sbatch_gets_the_list_as_one_word(block, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sbatch").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "bin/sbatch").chmod(0o755)
    for event in (verdict("old", time="2020-01-01T00:00:00Z"), verdict("a.example.org", "b")):
        append_event(tmp_path / "jobs", event)
    result = shell(block.text, tmp_path, TMPDIR=str(tmp_path))
    assert (result.stdout.splitlines(), result.stderr) == (["--exclude=a,b", "job.sh"], "")


def test_every_field_of_the_json_is_described(root):
    result = invoke_json("offenders", root, status=0)
    host = result["hardware"][0]
    described = set(re.findall(r"`(\w+)`", prose_of(PAGE).partition("## JSON")[2]))
    assert {*result, *result["against_no_host"], *host, *host["devices"][0]} <= described
