"""Dumps as files: named and saved in many ways, damaged, or hostile."""

import gzip
import json
import os
import pickle
import struct
import sys

import pytest
from explaining import explain, invoke, refusal, verdict
from made_up import RANK_2_IS_BEHIND, Recorder

from hangless.cli.explain import _progress
from hangless.importers.flight_recorder._names import ranks_by_name

JOB = Recorder(4).warm_up().call("all_reduce", [0, 1, 3], done=False)
RANK_2 = ("absent", [2], "likely")


def test_formats_may_be_mixed_and_other_files_lie_among_them(tmp_path):
    (tmp_path / "a0.gz").write_bytes(gzip.compress(JOB.pickled(0)))
    (tmp_path / "trace_1.txt").write_bytes(JOB.as_json(1).decode().encode("utf-16"))
    (tmp_path / "node7-rank2 (1).ledger").write_bytes(pickle.dumps(JOB.dump(2), 5))
    (tmp_path / "rank_3").write_bytes(JOB.pickled(3))
    (tmp_path / "rank_3.json").write_bytes(JOB.as_json(3))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(os.getpid))
    (tmp_path / "job.log").write_text(RANK_2_IS_BEHIND)
    found = explain(tmp_path)
    assert (found["culprits"], found["source"], found["warnings"]) == ([2], "dumps", [])
    assert found["files"][3] == str(tmp_path / "rank_3")


@pytest.mark.parametrize(
    "name",
    [
        "t_{}",
        "{}.pkl",
        "job42_{}_20240101.pkl",
        "run1/r{}/dump",
        "fr_{}_pid9{}7.v2",
        "local_rank0_rank{}",
        "{:05}",
    ],
)
def test_the_rank_is_found_in_the_path(name):
    paths = [f"/tmp/3/{name.format(rank, rank)}" for rank in (0, 1, 3)]
    assert list(map(ranks_by_name(paths).get, paths)) == [0, 1, 3]


def test_json_that_another_tool_wrote_again_reads_the_same(tmp_path):
    dump = json.loads(JOB.as_json(0).replace(b'"Float"', b'"torch.float32"'), parse_int=float)
    (JOB.write(tmp_path) / "trace_0").write_text(json.dumps(dump))
    found = explain(tmp_path)
    assert (found["cause"], found["warnings"]) == ("absent", [])


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(_progress, "_REDRAW_INTERVAL", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with _progress.progress("Reading dumps", 4) as show:
        show(2)
    shown = capsys.readouterr()
    assert (shown.out, "50%" in shown.err) == ("", is_terminal)


def test_a_dump_without_a_rank_is_not_given_one(tmp_path):
    (tmp_path / "dump").write_bytes(JOB.pickled(0))
    assert "dump: cannot tell whose dump this is" in refusal(tmp_path)


def test_folders_of_hosts_are_one_job_and_folders_of_attempts_are_not(tmp_path):
    JOB.write(tmp_path / "a", without=[2, 3])
    JOB.write(tmp_path / "b", without=[0, 1])
    assert verdict(tmp_path) == RANK_2
    later = Recorder(4).warm_up(9).call("all_reduce", [0, 2, 3], done=False)
    found = explain(later.write(tmp_path / "c", without=[1]), JOB.write(tmp_path / "a"))
    assert (found["culprits"], found["missing_ranks"], found["other_jobs"]) == ([1], [1], 1)


@pytest.mark.parametrize(
    "content",
    [JOB.pickled(0)[:-400], JOB.as_json(0)[:-400], gzip.compress(JOB.pickled(0))[:-90], b"", b"\x80"],
    ids=["pickle", "json", "gzip", "empty", "one byte"],
)
def test_a_truncated_dump_is_a_warning(tmp_path, content):
    (JOB.write(tmp_path) / "trace_0").write_bytes(content)
    found = explain(tmp_path)
    assert (found["culprits"], found["missing_ranks"]) == ([2], [0])
    assert [warning.partition(": ")[0] for warning in found["warnings"]] == [str(tmp_path / "trace_0")]


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (JOB.write(tmp_path) / "trace_0").write_bytes(pickle.dumps({"entries": Trap()}))
    assert "trace_0: a pickle that refers to code (posix.mkdir)" in refusal(tmp_path / "trace_0")
    assert "refers to code" in explain(tmp_path)["warnings"][0]
    (tmp_path / "alone").mkdir()
    (tmp_path / "trace_0").rename(tmp_path / "alone" / "trace_0")
    assert "trace_0: a pickle that refers to code" in refusal(tmp_path / "alone")
    assert not (tmp_path / "sprung").exists()


def shared_sizes():
    """A small pickle whose entries all refer to one huge list of sizes."""
    entry = JOB.entries[0][0] | {"input_sizes": [[1] * 60] * 100_000}
    return pickle.dumps({"entries": [entry | {"collective_seq_id": seq} for seq in range(60)]})


# How to make each hostile dump, and a part of the reason for refusing it.
HOSTILE = {
    "memo": (lambda: b"\x80\x02Nr\xff\xff\xff\x7f.", "past the limit"),
    "length": (lambda: b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "past the limit"),
    "deep key": (lambda: b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", "nested far deeper"),
    "wide key": (lambda: b"\x80\x02})" + b"2\x86" * 200 + b"Ns.", "longer than the limit"),
    "deep list": (lambda: b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "not a Flight Recorder dump"),
    "shared": (shared_sizes, "the limit"),
    "deep JSON": (lambda: b'{"pg_config": {}, "x": ' + b"[" * 100_000, "nested far deeper"),
    "gzip": (lambda: gzip.compress(b"\x80\x02pg_config") + gzip.compress(bytes(2**24)) * 99, "inflates past"),
    "ranks": (lambda: b'{"pg_config": {"0": {"ranks": "[0, 99999999999]"}}}', "not a list of ranks"),
    "expression": (lambda: b'{"pg_config": {"0": {"ranks": "print(1)"}}}', "not a list of ranks"),
    "off": (lambda: b'{"pg_config": {}, "pg_status": {}}', "TORCH_FR_BUFFER_SIZE"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_what_is_past_a_limit_is_refused(tmp_path, name):
    make, why = HOSTILE[name]
    (tmp_path / "trace_0").write_bytes(make())
    named, _, reason = refusal(tmp_path / "trace_0").partition("trace_0: ")
    assert named == f"hangless: {tmp_path}/"
    assert why in reason


def test_a_reader_that_a_dump_has_ended_is_replaced(tmp_path):
    (JOB.write(tmp_path) / "trace_0").write_bytes(HOSTILE["deep key"][0]())
    assert verdict(tmp_path) == RANK_2


def test_text_in_a_dump_stays_text(tmp_path):
    hostile = "<script>\x1b[2J\x9b[bold]\udc80"
    job = Recorder(2, **{hostile: [0, 1]})
    job.call("all_reduce", [0], group=hostile, done=False, frames=[{"name": hostile, "filename": hostile}])
    result = invoke(job.write(tmp_path / "dumps"), "--html", tmp_path / "page.html")
    assert result.exit_code == 1
    assert result.stdout.replace("\n", "").isprintable()
    page = (tmp_path / "page.html").read_text()
    assert "rank 1 did not come" in page
    assert "<script>" not in page


def test_ranks_in_the_same_state_are_shown_together(tmp_path):
    verdicts, in_full = invoke(JOB.write(tmp_path)).stdout.split("\nIn full\n")
    assert verdicts.startswith("likely: rank 2 did not come to all_reduce (the default group, operation 4)")
    assert "ranks 0-1, 3: all_reduce is unfinished" in in_full
    assert "/job/train.py:10 in step" in in_full


def test_a_dump_on_standard_input_is_known_by_its_content():
    job = Recorder(2).call("recv 1<-0", [1], done=False)
    result = invoke("-", "--json", input=job.pickled(1))
    assert json.loads(result.stdout)["suspects"] == [0]


def test_outputs_that_cannot_be_written_are_refused(tmp_path):
    JOB.write(tmp_path)
    assert "No such file" in refusal(tmp_path, "--html", tmp_path / "no" / "page.html")
    assert "one of the inputs" in refusal(tmp_path, "--html", tmp_path / "trace_0")
    assert "needs hangless's own" in refusal(tmp_path, "--export-dumps", tmp_path / "out")
