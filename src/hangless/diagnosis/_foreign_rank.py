"""The number by which a diagnosis knows a rank of another job."""

from __future__ import annotations

# No job has this many ranks, so the numbers of different jobs never meet.
_NUMBERS_PER_JOB = 2**32


class ForeignRank(int):
    """A rank of another job, in a snapshot that was merged from several jobs.

    To the rules it is one more rank. In text it reads as "2 of job NAME".
    """

    job: str
    """The title of its job."""
    rank: int
    """Its rank in that job."""

    def __new__(cls, job_number: int, job: str, rank: int) -> ForeignRank:
        """`job_number` counts the other jobs of one snapshot, from 1."""
        self = super().__new__(cls, job_number * _NUMBERS_PER_JOB + rank)
        self.job = job
        self.rank = rank
        return self

    def __str__(self) -> str:
        return f"{self.rank} of {self.job}"
