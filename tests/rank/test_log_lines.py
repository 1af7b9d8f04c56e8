"""The lines that a rank logs are safe to print, whatever the user has named things."""

import pytest
import torch.distributed as dist
from jobs import all_reduce, caught
from next_steps import assert_ends_with_next_step

import hangless


def is_named(rank):
    group = dist.new_group(group_desc="dp\x1b[2J\nfake line")
    if rank == 0:
        hangless.abort(group, "why\x1b[31m")
    error = caught(all_reduce, group)
    dist.barrier()
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError) as refused:
        group.barrier().wait()
    return f"{error}\n{refused.value}"


def test_the_users_names_and_reasons_stay_text(jobs):
    outcomes = jobs.run(is_named, 2)
    output = jobs.output()
    lines = [line for line in output.splitlines() if "hangless: aborted group" in line]
    assert len(lines) == 2, output
    for line in lines:
        assert r'"dp\x1b[2J\nfake line"' in line
        assert_ends_with_next_step(line)
    for text in (output, *(outcome.value for outcome in outcomes)):
        assert "\x1b" not in text and "\nfake" not in text
