"""Command lines are run; synopses, and commands within a sentence, are checked against `--help`."""

import re
import shlex

import pytest
import torch
import torch.distributed as dist
from command_line import invoke, invoke_json
from doc_blocks import ANY_PORT, PAGES, ROOT, covers, find, shell
from jobs import caught, monitors_of, until, verdict_of
from made_up import RANK_2_IS_BEHIND
from published import besides_events

TRAIN = """
import os, sys
import torch, torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", os.getenv("INIT_METHOD"), rank=rank, world_size=size)
total = torch.ones(1)
dist.all_reduce(total)
watched = " watched" if "hangless.watch" in sys.modules else ""
backend = f"{dist.get_backend()} {type(dist.group.WORLD).__name__}"
print(f"{backend} {total.item()} {sys.argv[1:]}{watched}\\n", end="")
dist.destroy_process_group()
"""
# Stands in for Slurm: two tasks with the caller's environment.
SRUN = """#!/bin/sh
export WORLD_SIZE=2 INIT_METHOD="file://$PWD/store"
RANK=0 "$@" &
RANK=1 "$@" && wait $!
"""


def train(block, folder, **env):
    (folder / "train.py").write_text(TRAIN)
    result = shell(f"set -e\n{block.text}", folder, OMP_NUM_THREADS="1", **env)
    until(lambda: not monitors_of(folder))
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@covers("docs/how-to/run-a-script-unchanged.md", "hangless run")
def test_run_serves_a_gloo_script_and_passes_its_arguments(block, tmp_path):
    assert train(block, tmp_path, **ANY_PORT) == ["gloo ProcessGroupHangless 2.0 ['--epochs', '3']"] * 2


def install_srun(folder):
    (folder / "bin").mkdir()
    (folder / "bin/srun").write_text(SRUN)
    (folder / "bin/srun").chmod(0o755)


@covers("docs/how-to/run-a-script-unchanged.md", "srun")
def test_the_variable_alone_does_the_takeover(block, tmp_path):
    install_srun(tmp_path)
    assert train(block, tmp_path) == ["gloo ProcessGroupHangless 2.0 []"] * 2


@covers("README.md", "hangless run --watch")
def test_both_ways_of_watching_leave_the_group_to_torch(block, tmp_path):
    install_srun(tmp_path)
    expected = ["gloo ProcessGroup 3.0 [] watched"] * 3 + ["gloo ProcessGroup 2.0 [] watched"] * 2
    assert train(block, tmp_path, **ANY_PORT) == expected


@covers("docs/how-to/watch-a-job.md", "hangless run", "srun")
def test_the_guide_to_watching_has_the_commands_of_the_readme(blocks):
    assert "".join(block.text for block in blocks) == find("README.md", "hangless run --watch").text


def check_explains_a_log(block, folder, monkeypatch):
    (folder / "job.log").write_text(RANK_2_IS_BEHIND)
    monkeypatch.chdir(folder)
    program, *words = block.text.split()
    assert program == "hangless"
    assert invoke_json(*words, status=1)["culprits"] == [2]


@covers("README.md", "job.log")
def test_the_readme_explains_a_log(block, tmp_path, monkeypatch):
    check_explains_a_log(block, tmp_path, monkeypatch)


@covers("docs/how-to/explain-a-dead-job.md", "job.log")
def test_the_guide_explains_a_log(block, tmp_path, monkeypatch):
    check_explains_a_log(block, tmp_path, monkeypatch)


def reduces_another_size(rank):
    return caught(dist.all_reduce, torch.ones(2 if rank == 1 else 4))


@covers("docs/how-to/explain-a-dead-job.md", "torchfrtrace")
def test_torchfrtrace_finds_the_culprit_in_an_export(block, jobs, tmp_path):
    verdict_of(jobs.run(reduces_another_size, 3), "mismatch", (1,))
    jobs.output()
    [job] = besides_events(jobs.folder)
    (tmp_path / "JOB").symlink_to(job)
    explained, traced = (shell(line, tmp_path) for line in block.text.splitlines())
    assert explained.returncode == 1, explained.stderr
    assert sorted(path.name for path in (tmp_path / "dumps").iterdir()) == ["trace_0", "trace_1", "trace_2"]
    assert invoke_json("explain", tmp_path / "dumps", status=1)["culprits"] == [1]
    assert traced.returncode == 0 and "Culprit rank 1" in traced.stderr, traced.stderr


def help_of(words):
    result = invoke(*words, "--help")
    assert result.exit_code == 0, result.output
    return result.stdout


def split(line):
    """The words that name the command, and the rest."""
    command, rest = re.fullmatch(r"hangless((?: [a-z]+(?= |$))*)(.*)", line).groups()
    return command.split(), rest


def check_synopsis(block):
    words, rest = split(" ".join(block.text.split()))
    text = help_of(words)
    option = r"(--[\w-]+)(?: ([A-Z][^\s\]]*))?"
    first_column = " ".join(re.findall(r"^  (--.*?)(?:  |$)", text, re.M))
    assert dict(re.findall(option, rest)) == dict(re.findall(option, first_column))
    arguments = r"\[(?!OPTIONS)([A-Z]+)(\.*)\](\.*)"
    ours, theirs = (
        [(name, inner + outer) for name, inner, outer in re.findall(arguments, usage)]
        for usage in (rest, text.splitlines()[0])
    )
    assert ours == theirs


@covers("docs/reference/commands.md", "hangless bench [")
def test_the_synopsis_of_bench(block):
    check_synopsis(block)


@covers("docs/reference/commands.md", "hangless bench faults [")
def test_the_synopsis_of_bench_faults(block):
    check_synopsis(block)


@covers("docs/reference/explain.md", "hangless explain [")
def test_the_synopsis_of_explain(block):
    check_synopsis(block)


@covers("docs/reference/status.md", "hangless status [")
def test_the_synopsis_of_status(block):
    check_synopsis(block)


def inline(program):
    pattern = rf"(?<!`)`({program} [^`\n]+)`"
    found = {line for path in PAGES.values() for line in re.findall(pattern, path.read_text())}
    assert found
    return sorted(found)


def test_commands_within_sentences_have_real_names_and_flags(capsys):
    from hangless.cli.run._command import run_job

    with pytest.raises(SystemExit):
        run_job(["--help"])  # Torchrun's parser prints this one.
    run_help = capsys.readouterr().out
    for line in inline("hangless"):
        words, rest = split(line)
        text = run_help if words == ["run"] else help_of(words)
        assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", text)), line


@covers("README.md", "make demo")
def test_make_lines_name_real_targets(block):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in [*block.text.splitlines(), *inline("make")]:
        program, *words = shlex.split(line, comments=True)
        assert program == "make" and {word for word in words if "=" not in word} <= set(targets), line


def test_scripts_within_sentences_exist():
    scripts = [word for line in inline("python") for word in line.split() if word.endswith(".py")]
    assert scripts
    assert [script for script in scripts if not (ROOT / script).is_file()] == []
