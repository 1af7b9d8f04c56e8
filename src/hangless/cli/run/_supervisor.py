"""Decides when `hangless run` ends the other ranks of a failed job, and what it prints at the end.

Torchrun ends all ranks as soon as one fails, often before any has its verdict. The supervisor holds it back.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

import psutil

from hangless.cli._terminal import print_notice, print_text, print_verdict
from hangless.cli.run._attempt import Attempt
from hangless.cli.run._ending import RankEnder
from hangless.cli.run._events import FailedAttempt, LauncherEvents
from hangless.cli.run._failure_event import event_of_first_failure, event_of_verdict
from hangless.cli.run._hang import diagnose_hang
from hangless.cli.run._tracebacks import print_tracebacks
from hangless.cli.run._watched import WatchedVerdicts
from hangless.diagnosis._post_mortem import post_mortem
from hangless.diagnosis._text import fold, ranks, seconds, signal_name
from hangless.record._event_claims import verdict_key
from hangless.record._run_folder import RunFolder
from hangless.record._verdict import REPORT_LINE, Cause, Verdict, headline

# After a verdict, all ranks get this long to end by themselves, so that those which wait can raise it. It
# also bounds the wait for a report once all ranks are gone.
_EXIT_TIMEOUT = 2.0
# If no verdict comes this long after a failure, the launcher ends the ranks anyway. It is long enough for a
# monitor that is still starting, on a busy machine.
_VERDICT_TIMEOUT = 5.0
# The pause between looks for the monitor's report.
_POLL_INTERVAL = 0.02


class Supervisor:
    """Tells torchrun's agent when an attempt is over and whether it succeeded.

    With its subclass in `_recovery.py`, it implements the protocol in `compat/_elastic.py`. The agent calls
    it from its polling loop, on one thread.
    """

    def __init__(
        self, folder: RunFolder, *, keep_survivors: bool, shutdown_grace: float, ends_on_proof: bool = False
    ) -> None:
        """With `ends_on_proof`, a watched job is ended as soon as it is proved to have failed."""
        self.last_summary = ""
        """What was last printed of how an attempt ended."""
        self._ends_on_proof = ends_on_proof
        self._folder = folder
        self._keep_survivors = keep_survivors
        self._shutdown_grace = shutdown_grace
        self._summary: Verdict | str | None = None
        self._was_signalled = False
        self._events = LauncherEvents()
        self._begin_attempt({}, 0)

    def _begin_attempt(self, pids: Mapping[int, int], world_size: int) -> None:
        self._attempt = Attempt(self._folder, pids, world_size)
        self._verdict_seen_at: float | None = None
        self._final_verdict: Verdict | None = None
        """The verdict over which the ranks are ended, although none of them may have failed."""
        self._ender: RankEnder | None = None
        self._watched = WatchedVerdicts(self._folder)
        self._traceback = ""
        self._is_over = False
        self._has_announced_grace = False
        self._has_failed = False
        self._hang: Verdict | None = None
        """The verdict that this launcher has made and reported, when a signal found the job hung."""
        self._outlived: set[str] = set()
        """The keys of the verdicts that the job had got over before it failed."""
        self._has_survived = False  # Every rank that no shrink left out has ended well.

    # When the ranks are ended

    def is_over(self, pids: Mapping[int, int], world_size: int) -> bool:
        """Whether the launcher may end and reap the ranks. `pids` is by global rank."""
        if pids != self._attempt.pids:  # The launcher has started the ranks, or started them again.
            self._begin_attempt(pids, world_size)
        if self._is_over:
            return True
        self._attempt.note_exits()
        self._act_on_watched_failure()
        if self._ender and not self._ender.step():
            return False
        self._final_verdict = self._folder.requested_end()
        if self._final_verdict:
            self._is_over = True
        elif self._keep_survivors:
            self._is_over = self._is_over_keeping_survivors()
        else:
            self._is_over = self._is_over_by_default()
        if self._is_over:
            self._end_leftover_ranks()
        return self._is_over

    def _act_on_watched_failure(self) -> None:
        """Begins to end the job, or else prints the verdict. The ranks of a watched group raise nothing."""
        if self._ender:
            return
        if self._ends_on_proof and (proof := self._watched.proof()):
            self._folder.request_end(proof)  # So that the monitor adds no verdict on the signals.
            self._ender = RankEnder(self._attempt, self._shutdown_grace)
            if self._attempt.running:
                print_notice("the job cannot go on; the verdict follows when the ranks have ended")
        elif self._keep_survivors or not self._attempt.failures:  # Otherwise the job is about to end.
            self._watched.print_new(ends_on_proof=self._ends_on_proof)

    def may_interrupt(self) -> bool:
        """Whether the launcher may end the ranks, in order to start again with other hosts."""
        self._attempt.note_exits()
        # If no rank here has failed, no verdict has been looked for, and the grace begins now.
        self._verdict_seen_at = self._verdict_seen_at or time.monotonic()
        self._is_over = self._keep_survivors or not self._is_any_in_grace(self._verdict_seen_at)
        if self._is_over:
            # Before the ranks are ended, since their ends could be taken for the fault.
            verdicts = self._attempt.verdicts()
            self._summary = verdicts[-1] if verdicts else None
            self._end_leftover_ranks()
        return self._is_over

    def has_given_up(self) -> bool:
        """Whether the attempt has failed even if no rank has."""
        return self._final_verdict is not None

    def _is_over_by_default(self) -> bool:
        """Whether all ranks have ended, or one has failed and the others have had their time."""
        attempt = self._attempt
        if not attempt.running:
            return True
        if not attempt.failures:
            return False
        now = time.monotonic()
        if self._verdict_seen_at is None and attempt.verdicts():
            self._verdict_seen_at = now
        since = self._verdict_seen_at or attempt.first_failure()[1].seen_at
        if self._verdict_seen_at:
            patience = _EXIT_TIMEOUT
        else:  # If no rank got as far as a group, there is no verdict to wait for.
            patience = _VERDICT_TIMEOUT if self._folder.arrivals() else 0.0
        return now >= since + patience and not self._is_any_in_grace(since)

    def _is_any_in_grace(self, since: float) -> bool:
        """Whether a rank that caught the error still has time. The first such answer is announced.

        All ranks are kept until then, because those that handle the error may need each other.
        """
        began_at = time.monotonic() - self._shutdown_grace
        handling = self._attempt.handling_error()
        in_grace = [rank for rank, until in handling.items() if max(since, until) > began_at]
        if in_grace and not self._has_announced_grace:
            self._has_announced_grace = True
            print_notice(
                f"waiting for {ranks(in_grace)}, which caught the error "
                f"(--shutdown-grace is {seconds(self._shutdown_grace)})"
            )
        return bool(in_grace)

    def _is_over_keeping_survivors(self) -> bool:
        """Whether the ranks that no shrink left out have all ended, or have given up on the rest."""
        attempt = self._attempt
        if not attempt.exits:
            return False
        if not attempt.failures.keys() <= attempt.arrived():  # A rank failed before it was in any group.
            return self._is_over_by_default()
        survivors = attempt.pids.keys() - attempt.ranks_left_out()
        running = (survivors or attempt.pids.keys()) - attempt.exits.keys()
        if running:  # Once a victim has given up, culprits that never came are not waited for.
            blamed = attempt.blamed_ranks((Cause.ABSENT, Cause.FROZEN))
            failed_victims = attempt.failures.keys() & (survivors - blamed)
            return running <= blamed and bool(failed_victims)
        self._has_survived = bool(survivors) and survivors.isdisjoint(attempt.failures)
        return True

    def _end_leftover_ranks(self) -> None:
        self._name_leftover_ranks()
        self._kill_leftover_ranks()

    def _name_leftover_ranks(self) -> None:
        """Say which ranks are about to be ended."""
        is_judged_otherwise = self._keep_survivors or self._final_verdict
        out_of_time = set() if is_judged_otherwise else self._attempt.handling_error().keys()
        if out_of_time:
            print_notice(
                f"ending {ranks(out_of_time)}, which caught the error but did not finish within "
                f"{seconds(self._shutdown_grace)}. For more time, raise --shutdown-grace, "
                "or wrap the work in hangless.grace()."
            )
        if others := self._attempt.running - out_of_time:
            print_notice(f"ending {ranks(others)}, which {'are' if len(others) > 1 else 'is'} still running")

    def _kill_leftover_ranks(self) -> None:
        """Kill stopped ranks, on which the launcher's signal has no effect, and those left out by a shrink.

        Their pids cannot have been reused: each has just been found to be an unreaped child, and the
        launcher reaps none until its call to the supervisor returns.
        """
        for rank in self._attempt.running:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self._attempt.pids[rank])
                if self._has_survived or process.status() == psutil.STATUS_STOPPED:
                    process.kill()

    def on_signal(self, number: int) -> None:
        """Take the verdict on a hung job, before the launcher passes its signal on and so ends the waits."""
        self._was_signalled = True
        if self._is_over or not self._attempt.pids:
            return
        if self._ender:  # The job has its verdict already.
            self._summary = self._folder.requested_end()
            self._kill_leftover_ranks()
            return
        self._attempt.note_exits()
        if not self._attempt.failures or self._keep_survivors:  # Else that failure is what matters.
            claims = self._attempt.event_claims()
            earlier = claims.published() if claims else set()
            self._summary = self._hang = diagnose_hang(self._attempt)
            self._outlived = earlier - {verdict_key(self._hang)} if self._hang else set()
        if isinstance(self._summary, Verdict):
            self._folder.request_end(self._summary)  # So that the monitor adds no verdict on the signal.
            print_notice(
                f"{signal_name(number)} found the job hung; the verdict follows when the ranks have ended"
            )
        self._summary = self._summary or self._watched.latest
        if self._summary:
            self._kill_leftover_ranks()

    # What is printed

    def on_traceback(self, text: str) -> None:
        """Keep the first traceback that a rank did not print itself, for a failure that has no verdict."""
        self._traceback = self._traceback or text

    def has_succeeded(self, will_restart: bool) -> bool:
        """Close the attempt once all ranks are gone. If a restart follows, print its summary now."""
        succeeded = not self._final_verdict and (self._has_survived or not self._attempt.failures)
        self._has_failed = not succeeded
        self._summary = self._summarise_success() if succeeded else self._summarise_failure()
        if will_restart and not succeeded:
            self._prepare_restart("starting the ranks again")
        return succeeded

    def on_interrupted(self) -> None:
        """Close an attempt that `may_interrupt` has ended, and print its verdict if it had one."""
        self._prepare_restart("starting the ranks again, since a host is waiting to join")

    def _prepare_restart(self, notice: str) -> None:
        self.print_summary()
        self._folder.clear()
        print_notice(notice)

    def _summarise_success(self) -> str | None:
        """A sentence on what the job got over, if anything. Its ranks have printed nothing about that."""
        if self._has_survived and (lost := self._attempt.ranks_left_out()):
            return f"the job finished without {ranks(lost)}"
        if verdict := self._watched.latest:
            return f"the ranks ended well after this verdict: {headline(verdict)}"
        was_caught = any(state.got_error for state in self._folder.states())
        verdicts = self._attempt.verdicts() if was_caught else []
        return f"the ranks caught this error, and ended well: {headline(verdicts[-1])}" if verdicts else None

    def _summarise_failure(self) -> Verdict | str:
        """The verdict on the first rank that failed, or else a sentence about how the attempt ended."""
        if self._final_verdict:
            return self._final_verdict
        attempt = self._attempt
        rank, how = attempt.first_failure()
        verdicts = self._await_verdicts()
        own = attempt.verdict_on(rank)  # The job may have got over an earlier one.
        if own is None or own in self._watched.printed:
            own = self._watched.after_those_outlived() or own
        if own:
            return own
        if rank in attempt.arrived():
            outlived = attempt.outlived_by(rank)
            self._outlived = set(map(verdict_key, outlived))
            if open_verdicts := [each for each in verdicts or self._post_mortems() if each not in outlived]:
                return open_verdicts[-1]
            calls = "it had got over an earlier verdict" if outlived else "no collective had failed"
            return f"{ranks([rank])} {how}; {calls}. See its own output."
        if verdicts and rank in verdicts[-1].culprits:
            return verdicts[-1]
        return self._describe_end_without_group(rank)

    def _describe_end_without_group(self, rank: int) -> str:
        how = self._attempt.failures[rank]
        return f"{ranks([rank])} {how} before it was in a group of hangless. See its own output."

    def _summarise_stop(self) -> Verdict | None:
        """The verdict on a job that was told to stop, if it had failed or its ranks got the signal too."""
        verdicts = self._attempt.verdicts()
        if not verdicts and (own := self._post_mortems()):
            verdicts = self._await_verdicts() or own
        return verdicts[-1] if verdicts else None

    def _await_verdicts(self) -> list[Verdict]:
        """If no rank got a verdict, the monitor writes its report only now that all are gone."""
        deadline = time.monotonic() + _EXIT_TIMEOUT
        verdicts = self._attempt.verdicts()
        while not verdicts and self._attempt.snapshots() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            verdicts = self._attempt.verdicts()
        return verdicts

    def _post_mortems(self) -> list[Verdict]:
        return list(filter(None, map(post_mortem, self._attempt.snapshots().values())))

    def _print_culprits_statuses(self, verdict: Verdict) -> None:
        """A rank that destroys its groups and then exits gets its verdict before its status is known."""
        if verdict.cause is Cause.EXITED:
            failures = self._attempt.failures.items()
            codes = ((rank, how.code) for rank, how in failures if rank in verdict.culprits and how.code > 0)
            for code, who in fold(codes).items():
                if f"status {code}" not in verdict.message:
                    print_notice(f"{ranks(who)} exited with status {code}")

    def _hosts_of_ranks(self) -> dict[int, str]:
        return dict.fromkeys(self._attempt.pids, self._events.publisher.settings.host)

    def _ends_on_all_hosts(self) -> bool:
        """Whether the other hosts' ranks end with this one's, before the monitors can make a verdict."""
        return self._was_signalled

    def _publish_end(self, summary: Verdict | str | None) -> None:
        has_failed, self._has_failed = self._has_failed, False
        self._events.on_end(self._folder)
        event = None
        if isinstance(summary, Verdict):
            event = event_of_verdict(summary, self._attempt, self._hosts_of_ranks())
        elif has_failed and self._attempt.failures:
            event = event_of_first_failure(self._attempt, self._events.publisher.settings.host)
        if event:
            is_published = REPORT_LINE in event.message and summary is not self._hang
            claims = self._attempt.event_claims()
            ends_all = self._ends_on_all_hosts()
            self._events.on_failure(FailedAttempt(event, is_published, claims, self._outlived, ends_all))

    def print_summary(self) -> None:
        """Print and publish the last attempt's verdict or summary, unless that has been done already."""
        summary = self._summary
        self._summary = None
        if summary is None and self._was_signalled:
            summary = self._summarise_stop()
        self.last_summary = str(summary or "")
        self._publish_end(summary)
        if summary:
            print_tracebacks(self._folder.states())
        if isinstance(summary, Verdict):
            if self._folder.claim_printing(summary.message):
                self._print_culprits_statuses(summary)
                print_verdict(f"hangless: {summary.message}", stderr=True)
            elif summary in self._watched.printed:
                print_notice(f"the verdict is above: {headline(summary)}")
        elif summary:
            if self._traceback:
                print_text(self._traceback, stderr=True)
            print_notice(summary)
