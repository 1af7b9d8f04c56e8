"""The supervisor's part in recovery: it restarts a job that uses `steps` at once, if a restart can help.

Until a rank reaches `steps`, everything is left to `Supervisor`.
"""

from __future__ import annotations

import os
import secrets
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from hangless.cli._terminal import print_notice
from hangless.cli.run._early_end import EarlyEnd
from hangless.cli.run._end_reasons import EndReasons, verdict_of
from hangless.cli.run._faults import FaultLog, error_behind
from hangless.cli.run._joining import Joiner
from hangless.cli.run._last_write import await_write, signals_noted
from hangless.cli.run._supervisor import Supervisor
from hangless.compat._rendezvous import Rendezvous
from hangless.diagnosis._text import ranks
from hangless.record import _run_folder
from hangless.record._run_folder import RunFolder
from hangless.record._verdict import Cause, Verdict
from hangless.recovery._messages import KEEPER_VARIABLE, STORE_PREFIX_VARIABLE
from hangless.recovery.keeper._keeper import Keeper
from hangless.recovery.warm._starter import WarmStarter
from hangless.system.forks._adopted import reap_orphans

# A host whose ranks have finished waits this long for the others, which may yet need a restart. Torchrun
# waits as long.
_FINISH_TIMEOUT = 300.0
# A host whose ranks have failed without a verdict waits this long for another host to pass one on.
_RELAY_TIMEOUT = 1.0
_RELAY_CHECK_INTERVAL = 0.01


class RecoveringSupervisor(Supervisor):
    """The supervisor of `hangless run`."""

    def __init__(self, folder: RunFolder, *, may_start_warm: bool, **options: Any) -> None:
        """`options` are those of `Supervisor`."""
        self._root = folder.path
        self._faults = FaultLog()
        self._warm = WarmStarter(print_notice) if may_start_warm else None
        self._is_warm = False
        self._restarts_left = 0
        self.stop_reason = ""
        """Why no restart follows the last attempt of a job that uses `steps`."""
        self._is_saving = False
        self._joiner = Joiner(lambda warning: self._events.publisher.record_warning(warning))
        super().__init__(folder, **options)

    def _begin_attempt(self, pids: Mapping[int, int], world_size: int) -> None:
        super()._begin_attempt(pids, world_size)
        self._early_end = EarlyEnd(self._attempt)
        self._end_reasons = EndReasons(self._attempt, self._early_end, self._watched, self._joiner)
        self._finished_at: float | None = None

    @property
    def _keeper(self) -> Keeper:
        assert self._joiner.keeper  # There is one from the first `join` on.
        return self._joiner.keeper

    # Starting an attempt

    def join(self, rendezvous: Rendezvous, restarts_left: int) -> None:
        """Meets the other launchers, and passes the attempt's keeper on to the ranks."""
        self._restarts_left = restarts_left
        self._is_warm = False
        is_first = self._joiner.keeper is None
        self._joiner.join(rendezvous)
        keeper = self._keeper
        os.environ[KEEPER_VARIABLE] = keeper.secret
        # Torch keeps one store for all attempts, and stock Gloo and NCCL would read the last one's addresses.
        # A prefix must be the same on all hosts, and only the keepers of a job that uses `steps` have met.
        os.environ.pop(STORE_PREFIX_VARIABLE, None)
        restart = "the ranks have been started again"
        if not self._joiner.is_restart:
            if not is_first and keeper.site.hosts.count == 1:
                os.environ[STORE_PREFIX_VARIABLE] = secrets.token_hex(4)
        else:
            os.environ[STORE_PREFIX_VARIABLE] = keeper.members[0].token
            print_notice(self._where_it_goes_on())
            restart += f"; {self._where_it_goes_on()}"
        self._events.on_start(self._joiner.speaker(), "" if is_first else restart)

    def _where_it_goes_on(self) -> str:
        match self._keeper.start_in_memory:
            case (step, True):
                return f"going on after the loop, which was left in step {step}"
            case (step, False):
                return f"going on from step {step}"
        return "no snapshot of all ranks is in memory, so the job goes on as a new run would"

    def start_rank(
        self, args: Sequence[str], env: Mapping[str, str], stdout: IO[str] | None, stderr: IO[str] | None
    ) -> Any:
        process = (
            self._warm.start(args, env, stdout, stderr) if self._warm and self._joiner.is_restart else None
        )
        self._is_warm = self._is_warm or process is not None
        return process

    def _prepare_warm_starts(self) -> None:
        if self._warm and self._restarts_left and self._keeper.hellos:
            self._warm.prepare([hello.imports for hello in self._keeper.hellos])

    def _is_awaited(self, pid: int) -> bool:
        """Whether another part of the launcher may wait for this child, which has ended."""
        is_server = self._warm is not None and self._warm.is_server(pid)
        return is_server or pid in self._attempt.pids.values() or self._events.publisher.is_running_hook

    # When the ranks are ended

    def await_news(self) -> bool:
        """A job that uses `steps` stays out of torchrun's loop, which is slow and fails with a lost store."""
        if self._joiner.uses_steps:
            self._early_end.pause(self._keeper.hang_ups)
        return self._joiner.uses_steps

    @property
    def _may_end_early(self) -> bool:
        return self._restarts_left > 0 and not self._keep_survivors and not self._keeper.refusal

    def is_over(self, pids: Mapping[int, int], world_size: int) -> bool:
        if not self._joiner.uses_steps:
            return super().is_over(pids, world_size)
        if pids != self._attempt.pids:
            self._begin_attempt(pids, world_size)
        if len(self._keeper.hellos) >= len(pids):
            self._prepare_warm_starts()
        reap_orphans(self._is_awaited)
        self._note_progress()
        if self._finished_at is None:
            if not self._is_over and self._ends_now():
                return True
            if not super().is_over(pids, world_size):
                return False
            others = self._joiner.others
            if not others or self._final_verdict or (self._attempt.failures and not self._has_survived):
                return True
            self._finished_at = time.monotonic()
            others.note_finished()
        return self._have_others_finished(self._finished_at)

    def _ends_now(self) -> bool:
        """Ends the ranks if the attempt has failed and there is nothing to wait for. Returns whether so."""
        self._attempt.note_exits()
        verdict = self._end_reasons.verdict(
            self._keeper, has_restarts=self._restarts_left > 0, may_end_early=self._may_end_early
        )
        if not verdict and not (self._may_end_early and self._early_end.has_waited_for_verdict()):
            return False
        if verdict:
            self._folder.request_end(verdict)  # So that the monitor adds no verdict on the signals.
        if verdict and verdict.cause is Cause.UNREACHABLE and (others := self._joiner.others):
            # Other hosts may not have this verdict. Unless told first, they would blame the ranks we kill.
            others.end_attempt(verdict)
            others.catch_up()
        self._final_verdict = verdict
        self._is_over = True
        self._early_end.kill_all()
        return True

    def _have_others_finished(self, since: float) -> bool:
        """For a host whose own ranks have ended well. Until then, it may have to start them again."""
        others = self._joiner.others
        if others is None or others.have_all_finished:
            if others and others.has_any_left:  # Torchrun's last barrier would wait for it.
                self._joiner.give_up_on_store()
            return True
        if others.ending:
            self._final_verdict = verdict_of(others.ending, self._keeper)
            return True
        if not others.is_store_lost and (loss := others.loss):
            self._final_verdict = loss
            return True
        if others.is_store_lost or time.monotonic() > since + _FINISH_TIMEOUT:
            others.leave()
            self._joiner.give_up_on_store()
            return True
        return False

    def _note_progress(self) -> None:
        keeper = self._keeper
        if self._faults.is_catching_up and keeper.start_step is not None:
            positions = keeper.positions().values()
            if len(positions) == len(keeper.site.share.ranks):
                self._faults.note_progress(keeper.start_step, min(positions))
                if not self._faults.is_catching_up:
                    self._events.on_caught_up(f"recovered from the fault {self._faults.faults[-1]}")

    # After an attempt

    def has_succeeded(self, will_restart: bool) -> bool:
        if not self._joiner.uses_steps:
            return super().has_succeeded(will_restart)
        self._keeper.close()
        if super().has_succeeded(will_restart=False):
            return True
        summary = self._summary
        verdict = summary if isinstance(summary, Verdict) else self._attempt.verdict_without_group()
        self.stop_reason = self._reason_to_stop(verdict, will_restart)
        others = self._joiner.others
        if self.stop_reason:
            self._begin_saving()
            if others:
                others.stop_job(
                    verdict, f"{self._keeper.site.host_name} has ended the job: {self.stop_reason}"
                )
                self._joiner.give_up_on_store()  # Its host may be gone by now.
        else:
            if others:
                others.end_attempt(verdict)
            self._prepare_restart("starting the ranks again")
            self._check_warm_start(verdict)
        return False

    def _await_verdicts(self) -> list[Verdict]:
        """If all ranks of this host are gone, only another host's ranks get the verdict."""
        others = self._joiner.others
        if others is None:
            return super()._await_verdicts()
        deadline = time.monotonic() + _RELAY_TIMEOUT
        while not (verdicts := self._attempt.verdicts()) and time.monotonic() < deadline:
            if others.ending:
                return [others.ending.verdict] if others.ending.verdict else []
            time.sleep(_RELAY_CHECK_INTERVAL)
        return verdicts

    def _describe_end_without_group(self, rank: int) -> str:
        if rank in self._keeper.positions():  # It has reached its loop, so the program makes no group.
            return f"{ranks([rank])} {self._attempt.failures[rank]}. See its own output."
        return super()._describe_end_without_group(rank)

    def _hosts_of_ranks(self) -> dict[int, str]:
        members = self._joiner.keeper.members if self._joiner.keeper else ()
        return {rank: each.host_name for each in members for rank in each.ranks} | super()._hosts_of_ranks()

    def _ends_on_all_hosts(self) -> bool:
        return self._joiner.uses_steps or super()._ends_on_all_hosts()

    def _reason_to_stop(self, verdict: Verdict, has_restarts: bool) -> str:
        """Adds the fault to the log. Returns why no restart follows, or nothing if one does."""
        keeper = self._keeper
        if keeper.refusal:
            self._summary = None  # The ranks have only raised what this says.
            return keeper.refusal
        host_of = self._hosts_of_ranks()
        fault = self._faults.add(verdict, error_behind(verdict, self._attempt), keeper.positions(), host_of)
        if (others := self._joiner.others) and others.stop_reason:
            return others.stop_reason
        if self._faults.is_repeat(fault):
            return f"no restart follows, since the same error twice {fault.place} is a bug: {fault.error}"
        return "" if has_restarts else "no restarts are left (--max-restarts)"

    def forbids_restart(self) -> bool:
        return bool(self.stop_reason)

    def _check_warm_start(self, verdict: Verdict) -> None:
        """Goes over to cold starts if the warm one may have been at fault. Those are always right."""
        if self._warm and self._is_warm and not self._keeper.hellos and verdict.cause is Cause.RAISED:
            print_notice("the script failed before its loop after a warm start, so later starts are cold")
            self._warm.close()
            self._warm = None
        self._prepare_warm_starts()

    def _prepare_restart(self, notice: str) -> None:
        if not self._joiner.uses_steps:
            super()._prepare_restart(notice)
            return
        self.print_summary()
        print_notice(notice)
        # A new folder, since the last attempt's monitor may still write to the old one.
        self._folder = RunFolder(
            Path(tempfile.mkdtemp(prefix=RunFolder.prefix_for(os.getpid()), dir=self._root))
        )
        os.environ[_run_folder.VARIABLE] = str(self._folder.path)
        self._begin_attempt({}, 0)

    # The end of the job

    def on_signal(self, number: int) -> None:
        """Saves first: the scheduler's SIGKILL may come before ranks that ignore the signal have ended.

        At a time limit, Slurm sends SIGTERM twice. So only another signal can cut this short.
        """
        with signals_noted([signal.SIGTERM]):
            self._begin_saving()
            super().on_signal(number)

    def _begin_saving(self) -> None:
        if self._joiner.keeper and not self._is_saving:
            self._keeper.close()
            if share := self._joiner.storage.share:
                self._joiner.storage.disk.begin_last(share)
            self._is_saving = True  # Last, so that `finish` does it all if a signal has cut this short.

    @property
    def has_left_threads(self) -> bool:
        """After `finish`: whether a thread may still be inside a request to the job's store."""
        return self._joiner.has_left_threads or self._events.has_asked_store

    def finish(self) -> int | None:
        """Saves the newest snapshot, prints the last lines, and ends what this launcher has started.

        Returns the number of a signal that has come meanwhile, if one has.
        """
        with signals_noted() as heard:
            self._begin_saving()
            if self._warm:
                self._warm.close()
            await_write(self._joiner.storage.disk, heard)
            self._joiner.close()
            self.print_summary()
            if self.stop_reason:
                print_notice(self.stop_reason)
            if self._faults.faults:
                print_notice("\n".join(self._faults.lines()))
            self._events.close()
        return next(iter(heard), None)
