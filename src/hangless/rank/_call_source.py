"""How supervision sees a group's calls, without knowing what moves them."""

from __future__ import annotations

from typing import Protocol

from hangless.record._verdict import Verdict


class CallSource(Protocol):
    """The calls that one rank makes on one group. The source itself writes their records to the ledger."""

    @property
    def issued(self) -> int:
        """The number of the last collective that this rank has issued."""

    @property
    def completed(self) -> int:
        """The number of the last collective that it has finished."""

    @property
    def needs_verdict(self) -> bool:
        """Whether a call cannot finish: for example, it has timed out or met a mismatch."""

    @property
    def needs_polling(self) -> bool:
        """Whether there are calls that no other thread may be polling."""

    @property
    def is_stopped(self) -> bool:
        """Whether calls fail at once, as after `stop` or an exception inside a wait."""

    @property
    def is_out_of_memory(self) -> bool:
        """Whether it has stopped for lack of memory."""

    def count_pending(self) -> int:
        """How many calls have neither finished nor failed."""

    def poll(self) -> None:
        """Brings the ledger up to date with what the diagnosis must know of the pending calls."""

    def mark_rank_dead(self, group_rank: int) -> None:
        """Makes any call that waits for this member wake the watchdog."""

    def finish_up_to(self, completed: int, deadline: float) -> None:
        """Waits, until the deadline at most, for the collectives that a peer has finished already."""

    def latch(self, verdict: Verdict) -> Verdict:
        """Offers the group's verdict to all ranks that share its memory. Returns the one that came first."""

    def latched_verdict(self) -> Verdict | None:
        """The verdict that this rank or another has latched, if any."""

    def stop(self) -> None:
        """Fails every pending and later call of this rank."""

    def close(self) -> None:
        """Lets the peers see that this rank has left. The caller holds the job lock."""

    def release(self, deadline: float) -> None:
        """Waits for its threads to end, until the deadline at most. It is called after `close`."""
