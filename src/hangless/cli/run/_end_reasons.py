"""Finds the verdict over which an attempt of a job that uses `steps` is ended, on this host or another."""

from __future__ import annotations

import time

from hangless.cli.run._attempt import Attempt
from hangless.cli.run._early_end import EarlyEnd
from hangless.cli.run._joining import Joiner
from hangless.cli.run._other_hosts import Ending
from hangless.cli.run._watched import WatchedVerdicts
from hangless.diagnosis._text import ranks
from hangless.record._snapshot import State
from hangless.record._verdict import Cause, Verdict
from hangless.recovery.keeper._keeper import Keeper

# The monitors get this much longer than `unreachable_after` to report a lost host. Their verdict says more.
_MONITORS_LEAD = 3.0


def verdict_of(ending: Ending, keeper: Keeper) -> Verdict:
    """The verdict on an attempt that another launcher has ended."""
    if ending.verdict:
        return ending.verdict
    if ending.replaced is None or not keeper.members:
        return Verdict(Cause.UNREACHABLE, (), "another host has given this attempt up")
    lost = keeper.members[ending.replaced]
    message = f"the host {lost.host_name} of {ranks(lost.ranks)} has been replaced by another"
    return Verdict(Cause.UNREACHABLE, lost.ranks, message)


class EndReasons:
    """The signs that one attempt has failed. It only reads them."""

    def __init__(
        self, attempt: Attempt, early_end: EarlyEnd, watched: WatchedVerdicts, joiner: Joiner
    ) -> None:
        self._attempt = attempt
        self._early_end = early_end
        self._watched = watched
        self._joiner = joiner

    def verdict(self, keeper: Keeper, *, has_restarts: bool, may_end_early: bool) -> Verdict | None:
        """The verdict over which the ranks are to be killed now, if there is one."""
        if may_end_early and (own := self._own_verdict(keeper)):
            return self._first_cause(own, keeper)
        ending = self._ending_elsewhere(keeper, may_end_early=may_end_early)
        if ending is None:
            return None
        # If no restart follows, ranks that have failed or have caught the error get their usual time.
        will_restart = has_restarts and not ending.stop_reason
        if not will_restart and (self._attempt.failures or self._attempt.handling_error()):
            return None
        return verdict_of(ending, keeper)

    def _first_cause(self, own: Verdict, keeper: Keeper) -> Verdict:
        """Ranks of another host may have died because their launcher ended them. It has then said why."""
        others = self._joiner.others
        if others and own.cause is Cause.DIED and set(own.culprits).isdisjoint(keeper.site.share.ranks):
            others.catch_up()
            if others.ending and others.ending.verdict:
                return others.ending.verdict
        return own

    def _own_verdict(self, keeper: Keeper) -> Verdict | None:
        attempt = self._attempt
        early_end = self._early_end
        verdict = (
            attempt.folder.requested_end() or self._watched.proof() or early_end.verdict_on_first_failure()
        )
        # An error that is caught outside the loop is the program's own affair, and so is its verdict.
        if verdict or any(hello.had_error for hello in keeper.hellos):
            return verdict
        is_in_loop = any(not position.has_ended for position in keeper.positions().values())
        if attempt.failures or (is_in_loop and early_end.has_any_got_error()):
            return next(reversed(attempt.verdicts()), None)
        return None

    def _ending_elsewhere(self, keeper: Keeper, *, may_end_early: bool) -> Ending | None:
        others = self._joiner.others
        if others is None:
            return None
        if others.ending or not (loss := others.loss):
            return others.ending
        if not keeper.hellos:  # New ranks would wait for that host, or the store, until their timeout.
            return Ending(loss)
        # Ranks in their loop need neither the store nor a launcher, so it takes a second sign to end them.
        if not may_end_early:
            return None
        watched = self._watched.latest
        if watched and watched.cause is Cause.UNREACHABLE:  # By itself that is no proof, and ends no job.
            return Ending(watched)
        return Ending(loss) if self._is_stuck_in_call(keeper) else None

    def _is_stuck_in_call(self, keeper: Keeper) -> bool:
        """Whether a rank has waited for so long that the monitors, if they had contact, would have spoken."""
        since = time.monotonic() - self._joiner.unreachable_after - _MONITORS_LEAD
        if any(position.began_at > since for position in keeper.positions().values()):
            return False
        jobs = self._attempt.snapshots().values()
        calls = (call for job in jobs for rank in job.ranks for call in rank.operations)
        return any(call.state is State.PENDING and call.issued_at < since for call in calls)
